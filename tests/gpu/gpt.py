import torch
from transformers import GPT2Config, GPT2LMHeadModel

from orchestrator import Recipe


class Gpt(Recipe):
    """GPT-2 small, with its dropout, on random tokens."""

    def model(self):
        return GPT2LMHeadModel(GPT2Config())

    def dataset(self, split):
        return torch.randint(50_000, (96, 512)) if split == "train" else None

    def loss(self, model, batch):
        assert batch.device == self.context.device
        return model(batch, labels=batch).loss

"""A tiny language model on sequences of unequal length."""

import torch
from torch import nn

from orchestrator import Loss, Recipe

MASKED = -100


def make_sequence(index, length=None):
    """Samples 4 to 7 have no label at all."""
    generator = torch.Generator().manual_seed(index)
    tokens = torch.randint(1, 20, (length or 2 + index * 7 % 11,), generator=generator)
    labels = torch.full_like(tokens, MASKED) if 4 <= index < 8 else tokens * 3 % 20
    return {"input_ids": tokens, "labels": labels, "index": index}


class Sequences(Recipe):
    def __init__(self, samples=60, held_out=23, dropout=0.0, too_long=None):
        self.lengths, self.dropout, self.too_long = {"train": samples, "eval": held_out}, dropout, too_long

    def model(self):
        return nn.Sequential(nn.Embedding(20, 8), nn.Dropout(self.dropout), nn.Tanh(), nn.Linear(8, 20))

    def dataset(self, split):
        return [make_sequence(i, 99 if i == self.too_long else None) for i in range(self.lengths[split])]

    def collate(self, samples):
        def padded(name, value):
            return nn.utils.rnn.pad_sequence([sample[name] for sample in samples], True, value)

        indices = torch.tensor([sample["index"] for sample in samples])
        return {"input_ids": padded("input_ids", 0), "labels": padded("labels", MASKED), "index": indices}

    def loss(self, model, batch):
        logits, labels = model(batch["input_ids"]).view(-1, 20), batch["labels"].view(-1)
        counted = labels != MASKED
        top1 = (logits.argmax(1) == labels)[counted].float().mean()
        return Loss(nn.functional.cross_entropy(logits, labels), counted.sum(), {"top1": top1})

    def predict(self, model, batch):
        tokens = batch["input_ids"]
        return {"index": batch["index"], "score": (model(tokens)[..., 0] * (tokens != 0)).sum(-1)}


class Encoded(Sequences):
    def collate(self, samples):
        from transformers import BatchEncoding

        return BatchEncoding(super().collate(samples))

    def loss(self, model, batch):
        return super().loss(model, {"input_ids": batch.input_ids, "labels": batch.labels})


class Consuming(Sequences):
    """Changes its batch in place."""

    def loss(self, model, batch):
        labels = batch.pop("labels")
        return super().loss(model, {"input_ids": batch["input_ids"].add_(1).remainder_(20), "labels": labels})


class Curriculum(Sequences):
    """Its batches depend on the step and on chance, in evaluation too."""

    def collate(self, samples):
        batch = super().collate(samples)
        batch["input_ids"] *= torch.rand(batch["input_ids"].shape) > 0.2
        return {n: t if n == "index" else t[:, : 2 + self.context.step].clone() for n, t in batch.items()}

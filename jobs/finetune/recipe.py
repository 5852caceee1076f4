"""Fine-tunes a causal language model from the Hugging Face hub or a folder, in full or with LoRA."""

from pathlib import Path
from typing import Any

import torch
from samples import IGNORED, Sample, SampleReader, as_number, pad

from orchestrator import InputError, Loss, Recipe

try:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ModuleNotFoundError as error:
    raise InputError(
        f"{error}. This example needs the finetune extra: pip install peft transformers"
    ) from None

LORA_NUMBERS = {"r", "lora_alpha", "lora_dropout"}


class FineTune(Recipe):
    def __init__(
        self,
        model: str,
        data: str,
        eval_data: str | float = 0.1,
        max_length: int = 256,
        too_long: str = "error",
        lora: dict[str, Any] | None = None,
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.lora, self.model_kwargs = model, lora, model_kwargs or {}
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.splits = SampleReader(self.tokenizer, max_length, too_long).read_splits(data, eval_data)

    def model(self) -> torch.nn.Module:
        model = AutoModelForCausalLM.from_pretrained(self.name, **self.model_kwargs)
        if self.lora is None:
            return model
        numbers = {key: as_number(self.lora[key]) for key in self.lora.keys() & LORA_NUMBERS}
        return get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM"} | self.lora | numbers))

    def dataset(self, split: str) -> list[Sample] | None:
        return self.splits.get(split)

    def collate(self, samples: list[Sample]) -> dict[str, torch.Tensor]:
        return pad(samples)

    def loss(self, model: Any, batch: dict[str, torch.Tensor]) -> Loss:
        # Nothing predicts the first token, so the model's mean leaves it out.
        predicted = (batch["labels"][:, 1:] != IGNORED).sum()
        return Loss(model(**batch, use_cache=False).loss, weight=predicted)

    def export(self, model: Any, directory: Path) -> None:
        if self.lora is not None:
            model.save_pretrained(directory / "adapter")
            model = model.float().merge_and_unload()  # A 16-bit weight would round the adapter away.
        model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)

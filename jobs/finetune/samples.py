"""Reads a text or JSON Lines file into token ids and labels. Each line that is not blank is one sample."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from orchestrator import InputError

IGNORED = -100  # The label that transformers leaves out of the loss.

Sample = dict[str, torch.Tensor]
Piece = tuple[str, bool]  # Some text, and whether the model learns to write it.

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TEXT_SUFFIXES = {".txt", ".text", ".md"}
_FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'
_SAVE_AS_UTF8 = "the file is not UTF-8 text. Save it as UTF-8."


class _BadLine(Exception):
    """What is wrong with a line, and the remedy."""


def as_number(value: Any) -> Any:
    """Under `params`, a number in quotes arrives as text, and 1e3 as a float. Anything else is left alone."""
    if isinstance(value, str | float):
        with suppress(ValueError):
            return int(number) if (number := float(value)).is_integer() else number
    return value


class SampleReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, too_long: str) -> None:
        most, max_length = tokenizer.model_max_length, as_number(max_length)
        if not isinstance(max_length, int) or not 2 <= max_length <= most:
            raise InputError(
                f"params.max_length is {max_length!r}. Give a whole number from 2 to the model's {most}.",
                setting="params.max_length",
            )
        if str(too_long).lower() not in ("error", "truncate", "skip"):
            raise InputError(
                f"params.too_long is {too_long!r}. Give error, truncate or skip.", setting="params.too_long"
            )
        self.tokenizer, self.max_length, self.too_long = tokenizer, max_length, too_long.lower()

    def read_splits(self, data: str, eval_data: str | float) -> dict[str, list[Sample]]:
        """`eval_data` is a file, or the share of `data` to hold out, evenly spread through it."""
        samples, eval_data = self.read(data), as_number(eval_data)
        if isinstance(eval_data, str):
            return {"train": samples, "eval": self.read(eval_data)}
        if not isinstance(eval_data, int | float) or not 0 <= eval_data < 1:
            raise InputError(
                f"params.eval_data is {eval_data!r}. Give a file, a share such as 0.1, or 0 for none.",
                setting="params.eval_data",
            )
        splits: dict[str, list[Sample]] = {}
        for index, sample in enumerate(samples):
            held_out = int((index + 1) * eval_data) > int(index * eval_data)
            splits.setdefault("eval" if held_out else "train", []).append(sample)
        if eval_data and "eval" not in splits and len(samples) > 1:  # The share is under one sample.
            splits["eval"] = [splits["train"].pop()]
        return splits

    def read(self, file: str) -> list[Sample]:
        path = Path(file).expanduser()
        is_json, samples, over = _holds_json(path), [], 0
        for number, line in _lines(path):
            try:
                ids, labels = self._encode(_parse(line) if is_json else {"text": line})
                if len(ids) > self.max_length:
                    over += 1
                    if self.too_long == "skip":
                        continue
                    self._check_truncation(labels)
            except _BadLine as error:
                raise InputError(f"{path}:{number}: {error}") from None
            kept = slice(self.max_length)
            samples.append({"input_ids": torch.tensor(ids[kept]), "labels": torch.tensor(labels[kept])})
        if not samples:
            remedy = (
                f"within {self.max_length} tokens. Raise params.max_length" if over else "in it. Add some"
            )
            raise InputError(f"{path} has no samples {remedy}.")
        if over:
            done = "Skipped" if self.too_long == "skip" else "Truncated"
            print(f"{done} {over} of the samples in {path}, for being over {self.max_length} tokens.")
        return samples

    def _check_truncation(self, labels: list[int]) -> None:
        if self.too_long == "error":
            raise _BadLine(
                f"the sample has {len(labels)} tokens, and params.max_length is {self.max_length}. "
                "Raise that and batching.max_tokens, or set params.too_long to truncate or skip."
            )
        if set(labels[1 : self.max_length]) == {IGNORED}:
            raise _BadLine(
                f"the prompt fills all {self.max_length} tokens, so truncating leaves nothing to learn. "
                "Raise params.max_length, or set params.too_long to skip."
            )

    def _encode(self, record: dict[str, Any]) -> tuple[list[int], list[int]]:
        """Pieces are tokenized apart, so that a prompt has the tokens that it will have in generation."""
        is_chat = "messages" in record
        ids: list[int] = []
        labels: list[int] = []
        for text, learned in self._turns(record["messages"]) if is_chat else _pieces(record):
            # A chat template writes its own special tokens.
            tokens = self.tokenizer.encode(text, add_special_tokens=not (ids or is_chat), verbose=False)
            ids += tokens
            labels += tokens if learned else [IGNORED] * len(tokens)
        if not is_chat and (end := self.tokenizer.eos_token_id) not in (None, ids[-1]):
            return [*ids, end], [*labels, end]
        return ids, labels

    def _turns(self, messages: Any) -> Iterator[Piece]:
        if not self.tokenizer.chat_template:
            raise _BadLine(
                f"{self.tokenizer.name_or_path} has no chat template. "
                'Choose an instruction-tuned model, or write "prompt" and "completion".'
            )
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise _BadLine('"messages" is not a list of {"role": ..., "content": ...}. Write it as one.')
        chat = [{"role": _text(each, "role").lower(), "content": _text(each, "content")} for each in messages]
        replies = [place for place, message in enumerate(chat) if place and message["role"] == "assistant"]
        if not replies:
            raise _BadLine('no message has the role "assistant" after a prompt. Add the reply to learn.')
        before = ""
        for place in replies:
            asked, answered = self._render(chat[:place], True), self._render(chat[: place + 1], False)
            if not (asked.startswith(before) and answered.startswith(asked)):
                raise _BadLine('the chat template rewrites earlier turns. Write "prompt" and "completion".')
            yield asked[len(before) :], False
            yield answered[len(asked) :], True
            before = answered

    def _render(self, chat: list[dict[str, str]], asking: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asking)
        except TemplateError as error:
            raise _BadLine(f"the chat template refuses the messages ({error}). Change them to fit.") from None


def pad(samples: list[Sample]) -> dict[str, torch.Tensor]:
    """Padding is masked and has no label, so any id serves and the tokenizer needs no pad token."""
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([s["labels"] for s in samples], batch_first=True, padding_value=IGNORED),
    }


def _holds_json(path: Path) -> bool:
    if path.suffix.lower() not in _JSON_SUFFIXES | _TEXT_SUFFIXES:
        raise InputError(f"{path} is neither text nor JSON Lines. Give a file that ends in .txt or .jsonl.")
    # Notepad saves data.jsonl as data.jsonl.txt.
    return any(suffix.lower() in _JSON_SUFFIXES for suffix in path.suffixes)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}. Give a path from the job file's folder, or a full one."
        ) from None
    except UnicodeDecodeError as error:
        number = len(error.object[: error.start + 1].splitlines())
        raise InputError(f"{path}:{number}: {_SAVE_AS_UTF8}") from None
    # splitlines() would also cut at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if "\0" in line:
            raise InputError(f"{path}:{number}: {_SAVE_AS_UTF8}")
        if line := line.lstrip("\ufeff").strip():  # Joined files have a byte order mark at each seam.
            yield number, line


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_each_field_once)
    except json.JSONDecodeError as error:
        if line[error.pos :].startswith("\t"):
            raise _BadLine(
                f"there is a tab inside quotes, at column {error.colno}. Write it as \\t."
            ) from None
        raise _BadLine(
            f"this is not JSON ({error.msg}: column {error.colno}). Write one whole object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise _BadLine("a value is nested too deeply, or a number is too long. Remove it.") from None
    if not isinstance(record, dict):
        raise _BadLine(f"this is not a JSON object. Write each line as {_FORMS}.")
    fields = [field for field in ("text", "prompt", "completion", "messages") if field in record]
    if fields not in (["text"], ["prompt", "completion"], ["messages"]):
        raise _BadLine(f"the fields are {json.dumps(list(record))}. Write exactly one of {_FORMS}.")
    return record


def _each_field_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for field, value in pairs:
        if field in record:
            raise _BadLine(f"{json.dumps(field):.40} is there twice. Keep one.")
        record[field] = value
    return record


def _pieces(record: dict[str, Any]) -> list[Piece]:
    if "text" in record:
        return [(_text(record, "text"), True)]
    return [(_text(record, "prompt"), False), (_text(record, "completion"), True)]


def _text(record: dict[str, Any], field: str) -> str:
    value = record.get(field)
    if not isinstance(value, str) or not value.strip():
        raise _BadLine(f'"{field}" is {json.dumps(value):.40}. Give it some text, or remove the line.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _BadLine(f'"{field}" has half a character, {value[error.start]!a}. Remove it.') from None
    # An accent can be saved as one character or as two, which would be different tokens.
    return unicodedata.normalize("NFC", value)

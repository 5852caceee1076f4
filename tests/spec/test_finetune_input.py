"""The fine-tuning example's parameters and data, with a tokenizer that takes a byte to a token."""

import pytest

from jobs.finetune.samples import IGNORED, SampleReader
from orchestrator import InputError


class Bytewise:
    model_max_length, eos_token_id, chat_template = 1024, 0, "role:content;"

    def encode(self, text, **_):
        return list(text.encode())

    def apply_chat_template(self, chat, add_generation_prompt, **_):
        turns = "".join(f"{each['role']}:{each['content']};" for each in chat)
        return turns + "assistant:" * add_generation_prompt


@pytest.fixture
def learned(tmp_path):
    def learned(content, max_length=100, too_long="error", eval_data=0):
        (file := tmp_path / "mes données.jsonl").write_text(content)
        splits = SampleReader(Bytewise(), max_length, too_long).read_splits(str(file), eval_data)
        return {
            name: [bytes(s["labels"][s["labels"] != IGNORED].tolist()) for s in samples]
            for name, samples in splits.items()
        }

    return learned


@pytest.mark.parametrize("max_length", ["3", 3e0])
def test_numbers_in_quotes_and_another_letter_case(learned, max_length):
    content = '{"text": "first"}\n{"text": "second"}'

    assert learned(content, max_length, "Truncate", "0.5") == {"train": [b"fir"], "eval": [b"sec"]}


def test_a_role_may_have_any_case(learned):
    content = '{"messages": [{"role": "User", "content": "Hi"}, {"role": "Assistant", "content": "Hello"}]}'

    assert learned(content) == {"train": [b"Hello;"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a", "text": "b"}', '"text" is there twice'),
        ('{"text": "a\tb"}', "there is a tab inside quotes, at column 12"),
        pytest.param("[" * 100_000, "a value is nested too deeply", id="deep"),
    ],
)
def test_an_ambiguous_line_gets_its_cause(learned, line, message):
    with pytest.raises(InputError, match=f"données.jsonl:2: {message}"):
        learned(f"\n{line}")

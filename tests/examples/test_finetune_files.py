import copy
import json
import unicodedata

import pytest
from transformers import AutoTokenizer

from jobs.finetune.samples import IGNORED, SampleReader
from orchestrator import InputError

pytestmark = pytest.mark.slow

END = "<|endoftext|>"
TEXTS = ["Un café, s'il vous plaît.", "One\u2028sample.", "Ångström"]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture
def read(tmp_path, tokenizer):
    """Gives each sample's whole text, and the part of it that is learned."""

    def read(content, name="data.jsonl", *, max_length=32, too_long="error", template=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        own = copy.copy(tokenizer)
        own.chat_template = template
        samples = SampleReader(own, max_length, too_long).read(str(tmp_path / name))
        return [
            (own.decode(s["input_ids"]), own.decode(s["labels"][s["labels"] != IGNORED])) for s in samples
        ]

    return read


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(*contents):
    return {
        "messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    }


SAVED = {
    "clean": lambda text: text,
    "byte order mark": lambda text: "\ufeff" + text,
    "joined files": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "DATA.JSONL.txt"])
def test_files_as_people_save_them(read, name, saved):
    clean = "\n".join(TEXTS) + "\n" if name == "data.txt" else jsonl(*({"text": text} for text in TEXTS))

    assert read(SAVED[saved](clean), name) == [(text + END, text + END) for text in TEXTS]


def test_only_the_completion_is_learned(read):
    content = jsonl({"id": 7, "prompt": "Two and two?", "completion": " Four."})

    assert read(content) == [(f"Two and two? Four.{END}", f" Four.{END}")]


def test_only_the_assistants_turns_are_learned(read):
    assert read(jsonl(chat("Hi", "Hello", "Bye", "So long")), template=TEMPLATE) == [
        ("[user]Hi;[assistant]Hello;[user]Bye;[assistant]So long;", "Hello;So long;")
    ]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("Hi", "Hello"), None, "has no chat template"),
        (chat("Hi"), TEMPLATE, 'no message has the role "assistant"'),
        (chat("Hi", None), TEMPLATE, '"content" is null'),
        ({"messages": "Hi"}, TEMPLATE, '"messages" is not a list'),
        (chat("Hi", "Hello"), "{{ messages[-1].content }}", "rewrites earlier turns"),
        (chat("Hi", "Hello"), "{{ raise_exception('no system turn') }}", "refuses .*no system turn"),
    ],
)
def test_a_chat_that_cannot_be_masked_is_refused(read, record, template, message):
    with pytest.raises(InputError, match=f"data.jsonl:1: .*{message}"):
        read(jsonl(record), template=template)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "café"}'.encode("cp1252"), "Save it as UTF-8"),
        ("é".encode("cp1252"), "Save it as UTF-8"),
        ('{"text": "x"}'.encode("utf-16-le"), "Save it as UTF-8"),
        (b'{"text": "cut', "not JSON .* one whole object on each line"),
        (b'[{"text": "x"}]', "not a JSON object"),
        (b'{"prompt": "x"}', r'the fields are \["prompt"\]. Write exactly one of'),
        (b'{"text": "x", "prompt": "y", "completion": "z"}', "Write exactly one of"),
        (b'{"prompt": "x", "completion": 4}', '"completion" is 4. Give it some text'),
        (b'{"text": " "}', "Give it some text"),
        (rb'{"text": "\ud83d"}', "half a character"),
    ],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(InputError, match=f"data.jsonl:3: .*{message}"):
        read(b'\xef\xbb\xbf{"text": "Fine."}\r\n\r\n' + line)


def test_a_file_that_gives_no_samples_is_refused(read, tokenizer, tmp_path):
    with pytest.raises(InputError, match=r"data\.jsonl has no samples"):
        read("\n\n")
    with pytest.raises(InputError, match=r"data\.csv is neither text nor JSON Lines"):
        read("prompt,completion\n", "data.csv")
    with pytest.raises(InputError, match=r"lost\.txt cannot be read"):
        SampleReader(tokenizer, 32, "error").read(str(tmp_path / "lost.txt"))


def test_long_samples_are_refused_truncated_or_skipped(read, capsys):
    content = "one two three\none two three four five\n"
    fits, cut = (f"one two three{END}",) * 2, ("one two three four",) * 2

    with pytest.raises(InputError, match=r"data\.txt:2: the sample has 6 tokens.*params\.too_long"):
        read(content, "data.txt", max_length=4)
    assert read(content, "data.txt", max_length=4, too_long="truncate") == [fits, cut]
    assert "Truncated 1 of the samples" in capsys.readouterr().out
    assert read(content, "data.txt", max_length=4, too_long="skip") == [fits]
    assert "Skipped 1 of the samples" in capsys.readouterr().out


def test_truncating_may_not_remove_the_whole_completion(read):
    with pytest.raises(InputError, match=r"data\.jsonl:1: the prompt fills all 4 tokens"):
        read(
            jsonl({"prompt": "one two three four", "completion": " five"}), max_length=4, too_long="truncate"
        )


@pytest.mark.parametrize("setting", [{"max_length": 1025}, {"too_long": "cut"}])
def test_a_bad_setting_is_named(read, setting):
    with pytest.raises(InputError, match=f"params.{next(iter(setting))} is"):
        read(jsonl({"text": "Fine."}), **setting)


def test_evaluation_takes_a_share_a_file_or_nothing(tokenizer, tmp_path):
    (data := tmp_path / "data.txt").write_text("\n".join("abcdef"))
    (other := tmp_path / "other.txt").write_text("z")

    def letters(eval_data):
        splits = SampleReader(tokenizer, 8, "error").read_splits(str(data), eval_data)
        return {
            name: tokenizer.decode([int(s["input_ids"][0]) for s in part]) for name, part in splits.items()
        }

    assert letters(0.34) == {"train": "abde", "eval": "cf"}
    assert letters(0.1) == {"train": "abcde", "eval": "f"}
    assert letters(str(other)) == {"train": "abcdef", "eval": "z"}
    assert letters(0) == {"train": "abcdef"}
    with pytest.raises(InputError, match=r"params\.eval_data is 10"):
        letters(10)

"""Job files as people save them."""

import json

import pytest

from orchestrator.errors import InputError
from orchestrator.spec import load_job

TEXT = "name: café\nrecipe: r.py:R\nsteps: 10000\nparams:\n  lr: 0.0001\n  mood: 😀\n"
DATA = {"name": "café", "recipe": "r.py:R", "steps": 10000, "params": {"lr": 0.0001, "mood": "😀"}}


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        "\ufeff\r\n" + TEXT.replace("\n", "  \r\n \r\n"),
        f"---\n# A comment\n{TEXT}...\n",
        TEXT.replace("10000", "10_000").replace("0.0001", "1e-4"),
        TEXT.replace("10000", '"10000"'),
        TEXT.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        json.dumps(DATA),
        json.dumps(DATA, separators=(",", ":")),
        json.dumps(DATA, indent="\t", ensure_ascii=False),
    ],
)
def test_the_same_job_saved_another_way(load, text):
    assert load(text, whole=True).job.model_dump(include=set(DATA)) == DATA


def test_a_numeric_name_keeps_its_digits(load):
    assert load(TEXT.replace("café", "007"), whole=True).job.name == "007"
    assert load("", "name=1.10").job.name == "1.10"


def test_anchors_and_merge_keys(load):
    text = "params:\n  a: &a {x: 1, y: 1}\n  b: &b {x: 2, z: 2}\n  c: {y: 3, <<: [*a, *b]}\n  d: *a"
    params = load(text, "params.d.x=9").job.params
    assert params["c"] == {"x": 1, "y": 3, "z": 2}
    assert (params["a"]["x"], params["d"]["x"]) == (1, 9)


@pytest.mark.filterwarnings("error")
def test_an_alias_means_the_latest_anchor_of_its_name(load):
    assert load("params: {a: &x 1, b: &x 2, c: *x}").job.params["c"] == 2


def test_a_point_and_three_zeros_are_decimals_where_decimals_can_be(load):
    job = load("optimizer: {clip_norm: 1.000}\nparams: {scale: 10.000}\nseed: 10.0").job
    assert (job.optimizer.clip_norm, job.params, job.seed) == (1, {"scale": 10}, 10)


def test_accents_and_spaces_in_the_path(tmp_path):
    (folder := tmp_path / "Données d'été (2)").mkdir()
    (folder / "mön job.YAML").write_bytes(TEXT.encode())
    file = load_job(folder / "mön job.YAML")
    assert (file.folder, file.job.model_dump(include=set(DATA))) == (folder, DATA)


def multiplied(link):
    lines = [f"  a{n}: &a{n} {link.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["params:", "  a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "job.yaml: The file is empty."),
        (b"# nothing yet\n", "job.yaml: The file is empty."),
        (b"- a\n", 'job.yaml: The file holds ["a"], not settings.'),
        (b"steps: 1\nname: caf\xe9\n", "job.yaml:2: The file is not UTF-8 text (byte 0xe9)."),
        (TEXT.encode("utf-16"), "job.yaml:1: The file is not UTF-8"),
        ("seed: \x00", "job.yaml:4: There is a control character, U+0000."),
        ("seed: 1\nseed: 2", "job.yaml:5: seed is already set on line 4."),
        ("batching:\n\tsize: 4", "job.yaml:5: There is a tab"),
        ("batching:\n  size: 4\n\tsplits: 2", "job.yaml:6: There is a tab"),
        ("optimizer:\n  lr: 0,001", 'job.yaml:5: optimizer.lr is "0,001", but a number takes no comma.'),
        ("optimizer: {lr: 0,001}", 'job.yaml:4: optimizer.lr is "0,001", but a number takes no comma.'),
        ("params: {dropout: 0,1}", "job.yaml:4: params.dropout is 0,1, with a comma."),
        ("seed: 10.000", "could mark decimals or thousands. Write 10 or 10_000."),
        ("checkpoint: {every: 1.000}", "could mark decimals or thousands. Write 1 or 1_000."),
        ("batching:\n\u00a0\u00a0size: 4", "job.yaml:5: This line is indented with no-break spaces."),
        (b"```yaml\nname: a\n```", "job.yaml:1: This line is a Markdown code fence."),
        ("batching: {size: 4\nseed: 1", "that starts on line 4"),
        ("init_from: {source: a, rules: [{match: *.bias}]}", "Quote a value that starts with *."),
        ('storage: "C:\\work"', "single quotes"),
        ("name:\u00a0a\nsteps: 1".encode(), "job.yaml:1: A no-break space"),
        ("---\nname: b", "job.yaml:4: A second document"),
        ("params: {a: !!python/tuple [1]}", "job.yaml:4: The tag !!python/tuple"),
        ("params: {a: {{ b }}}", "job.yaml:4: A key must be a name."),
        ("params: &a {b: *a}", "nested more than 50 deep"),
        ("params: &a {<<: *a}", "nested more than 50 deep"),
        pytest.param("params: " + "[" * 600 + "]" * 600, "nested more than 50 deep", id="deep"),
        pytest.param(multiplied("{{<<: [{}]}}"), "more than 200,000 values", id="merges"),
        pytest.param("#" * 2**20, "job.yaml: The file is over 1 MiB.", id="large"),
    ],
)
def test_an_unreadable_file_gets_its_cause(refusal, text, message):
    assert message in refusal(text)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: There is no such job file"):
        load_job(tmp_path / "absent.yaml")
    with pytest.raises(InputError, match="That is a folder"):
        load_job(tmp_path)

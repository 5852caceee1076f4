"""`guard.bad_samples` on streams. The reference is the same stream with a filter in the errors' place."""

import json
import re
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from orchestrator import InputError, RunError, Stream
from orchestrator.data.files import BadRecord
from orchestrator.protocol.faults import Fault
from tests.data_files.writers import read_all, tar, written
from tests.streams.engine import BATCHING, Engine, ids, noisy, write, write_numbered
from tests.workspace import assert_same_bits, slow

SETTINGS = {"batching": BATCHING, "data": {"lanes": 3, "shuffle_buffer": 10}, "guard": {"bad_samples": 99}}
BAD = {0, 1, 2, 17, 29, 30, 31, 64, 79, 80, *range(130, 141)}


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path / "data", [30, 0, 50, 21, 40], padding=2500)


def decode(record):
    if record["id"] in BAD:
        raise ValueError(f"cannot decode {record['id']}")
    return record


def is_good(record):
    return record["id"] not in BAD


def twice(sample):
    return [sample, {"input_ids": sample["input_ids"] + 1}]


def contents(steps):
    return [(step.epoch, repr(step.micro_batches), step.after) for step in steps]


def lists(steps):
    return [step.left_out for step in steps]


def bad_ids(steps):
    return sorted(int(bad.error.split()[-1]) for step in steps for bad in step.left_out)


ENDINGS = {
    "map": lambda stream: stream.map(noisy),
    "flat_map": lambda stream: stream.flat_map(lambda record: [noisy(record)] * (record["id"] % 3)),
    "pack": lambda stream: stream.map(noisy).pack(7),
    "pack, then flat_map": lambda stream: stream.map(noisy).pack(11).flat_map(twice),
}


@pytest.mark.parametrize("shuffle", [True, slow(False)])
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_failing_function_acts_as_a_filter_and_lists_each_record_once(files, ending, shuffle):
    settings = SETTINGS | {"batching": BATCHING | {"shuffle": shuffle}, "data": {"lanes": 3}}

    def engine():
        return Engine(lambda: ending(Stream(files).map(decode)), **settings)

    steps = engine().steps(epochs=2)
    filtered = Engine(lambda: ending(Stream(files).filter(is_good)), **settings).steps(epochs=2)

    assert contents(steps) == contents(filtered)
    for epoch in (0, 1):
        assert bad_ids([step for step in steps if step.epoch == epoch]) == sorted(BAD)
    assert len({bad.name for step in steps for bad in step.left_out}) == len(BAD)
    assert lists(engine().steps(epochs=2, ranks=3)) == lists(steps)
    assert lists(engine().steps(epochs=2, workers=2)) == lists(steps)
    resumed = engine()
    assert lists([resumed.steps(1, ranks=1 + n % 2)[0] for n in range(len(steps))]) == lists(steps)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("good", "drop_last"), [(16, False), (64, False), (20, False), (20, True)])
def test_records_after_the_last_sample_are_listed_in_the_last_step(tmp_path, good, drop_last, workers):
    write(tmp_path / "a.jsonl", [{"id": n} for n in (*range(200, 200 + good), 130, 131)])
    batching = BATCHING | {"shuffle": False, "drop_last": drop_last}
    engine = Engine(
        lambda: Stream(str(tmp_path / "a.jsonl")).map(decode),
        **SETTINGS | {"batching": batching, "data": {"lanes": 1}},
    )
    *others, last = engine.steps(epochs=1, workers=workers)

    assert not bad_ids(others)
    assert last.left_out == (
        (f"{tmp_path}/a.jsonl, record {good + 1}", "ValueError: cannot decode 130"),
        (f"{tmp_path}/a.jsonl, record {good + 2}", "ValueError: cannot decode 131"),
    )


def test_a_packed_sample_whose_function_fails_is_left_out(files):
    def engine(last):
        return Engine(lambda: last(Stream(files).map(noisy).pack(7)), **SETTINGS)

    def fail_on_odd(stream):
        return stream.filter(lambda sample: 1 // (int(sample["input_ids"][0]) % 2 - 1))

    steps = engine(fail_on_odd).steps(epochs=1)
    filtered = engine(lambda stream: stream.filter(lambda sample: sample["input_ids"][0] % 2 == 0))
    every = sum(len(step.samples) for step in engine(lambda stream: stream).steps(epochs=1))

    assert contents(steps) == contents(filtered.steps(epochs=1))
    names = [bad.name for step in steps for bad in step.left_out]
    assert len(set(names)) == len(names) == every - sum(len(step.samples) for step in steps) > 0


def test_broken_lines_act_as_filtered_records(tmp_path, files):
    filtered = Engine(lambda: Stream(files).filter(is_good), **SETTINGS).steps(epochs=1)
    for path in (tmp_path / "data").iterdir():
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line if is_good(json.loads(line)) else f"[{line[1:]}" for line in lines))
    steps = Engine(lambda: Stream(files), **SETTINGS).steps(epochs=1, ranks=2, workers=1)

    assert ids(steps) == ids(filtered)
    named = []
    for name, _ in sum(lists(steps), ()):
        path, kind, number = re.fullmatch(r"(.*), (line|the line at byte) (\d+)", name).groups()
        text = (tmp_path / path).read_text()
        line = text.splitlines()[int(number) - 1] if kind == "line" else text[int(number) :]
        named.append(int(re.match(r'\["id": (\d+)', line)[1]))
    assert sorted(named) == sorted(BAD)


def parquet_with_bad_text():
    texts = pyarrow.array([b"a", b"\xff", b"c"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"txt": texts}), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "data", "places"),
    [
        ("a.jsonl", b'{"txt": "a"}\n{"txt\n\n7\n{}\n\xff\n{"txt": "c"}', [f"line {n}" for n in (2, 4, 5, 6)]),
        ("a.csv", b'txt,n\na,1\nb\n"b"b,2\n"\xff\nb",3\nc,4\n', ["line 3", "line 4", "line 5"]),
        ("a.tar", tar([("1.txt", "a"), ("2.txt", b"\xff"), ("3.txt", "c")]), ["sample 2 ('2')"]),
        ("a.parquet", parquet_with_bad_text(), ["row 2"]),
    ],
    ids=["jsonl", "csv", "tar", "parquet"],
)
def test_a_reader_goes_on_after_a_record_that_it_cannot_parse(tmp_path, name, data, places):
    file = written(tmp_path / name, data)
    first, *bad, last = records = read_all(file, columns=["txt"], yields_bad_records=True)

    assert (first, last) == ({"txt": "a"}, {"txt": "c"})
    assert [each.place for each in bad if isinstance(each, BadRecord)] == places
    assert read_all(file, columns=["txt"], skip=2, yields_bad_records=True) == records[2:]
    with pytest.raises(InputError, match=r"set guard\.bad_samples"):
        read_all(file, columns=["txt"])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", b'txt\na\n"b\nc\nd\n'),
        ("a.csv", b"\xff\na\n"),
        ("a.tar", tar([("1.txt", "a" * 2000)])[:1500]),
    ],
    ids=["an open quote", "a bad header", "a tar that is cut short"],
)
def test_damage_that_may_hide_any_number_of_records_stays_an_error(tmp_path, name, data):
    with pytest.raises(InputError, match="repair"):
        read_all(written(tmp_path / name, data), yields_bad_records=True)


def test_a_failing_function_names_a_parquet_row_and_a_key_in_a_tar(tmp_path):
    write(tmp_path / "a.parquet", [{"id": n} for n in range(3, 20)])
    written(tmp_path / "a.tar", tar([("cat.cls", 3), ("dog.cls", 17)]))

    def names(stream):
        return [bad.name for bad in sum(lists(Engine(lambda: stream, **SETTINGS).steps(epochs=1)), ())]

    assert names(Stream(f"{tmp_path}/a.parquet").map(decode)) == [f"{tmp_path}/a.parquet, row 15"]
    images = Stream(f"{tmp_path}/a.tar").map(lambda record: decode({"id": record["cls"]}))
    assert names(images) == [f"{tmp_path}/a.tar, record 2 ('dog')"]


def test_a_stream_in_which_everything_fails_ends_at_once(files):
    calls = []

    def fail(record):
        calls.append(record["id"])
        raise KeyError("text")

    with pytest.raises(RunError, match=r"(?s)At least 4 samples.*allows 3.*KeyError: 'text'"):
        Engine(lambda: Stream(files).map(fail), **SETTINGS | {"guard": {"bad_samples": 3}}).steps(1)
    assert len(set(calls)) == 4
    mixture = Stream.mix({"good": (Stream(files), 1), "bad": (Stream(files).map(fail), 1)})
    with pytest.raises(InputError, match=r"no sample in .* bad records are left out.*KeyError"):
        Engine(lambda: mixture, **SETTINGS | {"guard": {"bad_samples": 999}}).steps(1)


def test_outages_passing_errors_and_mistakes_in_the_recipe_are_never_skipped(files):
    def outage(record):
        raise ValueError from TimeoutError()

    errors = [KeyError()]

    def once(record):
        if errors:
            raise errors.pop()
        return record

    for function, kind in [(outage, ValueError), (once, KeyError), (lambda record: None, InputError)]:
        with pytest.raises(kind):
            Engine(lambda function=function: Stream(files).map(function), **SETTINGS).steps(1)


def test_another_iterable_refuses_the_setting():
    with pytest.raises(InputError, match="cannot go on after an error"):
        Engine(lambda: iter(range(99)), **SETTINGS)


def job(workspace, limit, **params):
    if not (workspace.folder / "data").exists():
        write_numbered(workspace.folder / "data", [40, 0, 35, 25], padding=3000)
        write(workspace.folder / "held-out.jsonl", [{"id": n} for n in range(200, 210)])
    settings = {"recipe": "unreadable.py:Records", "params": params, "data": {"shuffle_buffer": 10}}
    return settings | {"guard": {"bad_samples": limit}}


def assert_as_if_filtered(run, workspace, bad):
    filtered = workspace.run_in_process(**job(workspace, 0, filtered=bad))
    counts = [row.get("skipped/bad_sample", 0) for row in run.metrics]
    rows = [{key: row[key] for key in row if key != "skipped/bad_sample"} for row in run.metrics]
    assert_same_bits(SimpleNamespace(metrics=rows, weights=run.weights), filtered)
    assert sum(counts[:5]) == sum(counts[5:10]) == len(bad)


def test_a_run_goes_on_once_its_limit_is_raised(workspace):
    run = workspace.job(**job(workspace, 0, bad=[7, 50, 99]))
    with pytest.raises(RunError, match=r"(?s)cannot decode.*set guard\.bad_samples"):
        run.run(in_process=True)
    with pytest.raises(RunError, match="allows 2"):
        run.resume(overrides=["guard.bad_samples=2"], in_process=True)
    run.resume(overrides=["guard.bad_samples=3"], in_process=True)

    assert_as_if_filtered(run, workspace, [7, 50, 99])


def test_evaluation_is_not_guarded(workspace):
    with pytest.raises(RunError, match="cannot decode 203"):
        workspace.run_in_process(**job(workspace, 5, bad=[203]))


@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize("settings", [slow({}), slow({"parallel": {"shard": True}})])
def test_kills_and_resizes_change_nothing(workspace, settings):
    run = workspace.job(**job(workspace, 3, bad=[7, 50, 99]), ranks=3, **settings).run(
        Fault(action="kill", step=3, phase="forward", rank=1), Fault(action="resize", step=7, resize_to=1)
    )
    assert_as_if_filtered(run, workspace, [7, 50, 99])

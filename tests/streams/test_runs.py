"""Whole runs on streams."""

import io
import threading

import pytest
from rich.console import Console

import orchestrator
from orchestrator import InputError, RunError
from orchestrator.protocol.faults import Fault
from orchestrator.reporting.plan_view import render_plan
from orchestrator.store import open_store
from tests.layouts.common import layout, name_of
from tests.s3 import s3, s3_server  # noqa: F401
from tests.streams.engine import write, write_numbered
from tests.workspace import assert_same_bits, exhaustive

RECORDS = {"recipe": "streamed.py:Records", "data": {"shuffle_buffer": 10}}
MIXED = {"recipe": "streamed.py:Mixed", "data": {"lanes": 5, "shuffle_buffer": 10}}
EPOCHS = {"steps": None, "epochs": 2, "schedule": None}


@pytest.fixture(autouse=True)
def files(workspace):
    write_numbered(workspace.folder / "data", [40, 0, 35, 25], padding=3000)
    write_numbered(workspace.folder / "code", [15, 20], "parquet", padding=100)
    write(workspace.folder / "held-out.jsonl", [{"id": n} for n in range(21)])


def texts(run, kind):
    return "\n".join(event.text for event in run.events(kind))


def test_epochs_evaluation_and_prediction(workspace):
    run = workspace.run_in_process(**RECORDS | EPOCHS, evaluate={"every": "1 epoch"})

    assert [(row["epoch"], row["samples"]) for row in run.metrics] == [
        (epoch, samples) for epoch in (0, 1) for samples in (24, 24, 24, 24, 4)
    ]
    assert sum(row["id"] * row["samples"] for row in run.metrics) == pytest.approx(2 * sum(range(100)))
    assert [row["step"] for row in run.metrics if row.get("eval/samples") == 21] == [5, 10]
    assert (run.status.state, run.status.steps) == ("succeeded", 10)
    assert list(orchestrator.predict(run.path, split="train", in_process=True)) == list(range(100))


def test_adaptive_batches_grow_and_keep_their_epochs(workspace):
    batching = {"kind": "adaptive", "size": 2, "max_size": 16, "micro_size": 1}
    settings = (
        RECORDS
        | EPOCHS
        | {"recipe": "streamed.py:Drowned", "batching": batching, "checkpoint": None, "evaluate": None}
    )
    run = (
        workspace.job(**settings).run(Fault(action="stop", step=30), in_process=True).resume(in_process=True)
    )

    assert max(row["samples"] for row in run.metrics) > 2
    assert sum(row["id"] * row["samples"] for row in run.metrics) == pytest.approx(2 * sum(range(100)))
    assert_same_bits(run, workspace.run_in_process(**settings))


def test_a_run_ends_if_a_larger_batch_leaves_its_last_epoch_no_step(workspace):
    settings = RECORDS | EPOCHS | {"epochs": 1, "batching": {"size": 24, "drop_last": True}}
    run = workspace.job(**settings).run(Fault(action="stop", step=3), in_process=True)
    run.resume(overrides=["batching.size=40"], in_process=True)

    assert (run.status.state, run.status.step) == ("succeeded", 3)
    assert run.metrics[-1]["eval/samples"] == 21


def test_resume_changes_the_mixture_and_ignores_added_files(workspace):
    def stopped(name):
        return workspace.job(name, **MIXED).run(Fault(action="stop", step=6), in_process=True)

    run, reference = stopped("run"), stopped("reference").resume(overrides=["params.code=9"], in_process=True)
    write(workspace.folder / "data/0000a.jsonl", [{"id": n} for n in range(500)])
    with (workspace.folder / "streamed.py").open("a") as recipe:
        recipe.write("# After this edit, a resume runs in a copy of the folder, with another __file__.\n")
    run.resume(overrides=["params.code=9"], in_process=True)

    assert_same_bits(run, reference)
    assert "0000a.jsonl" in texts(run, "note")
    assert [row["data/code/share"] for row in run.metrics] == [0.25] * 6 + [0.75] * 6
    assert [row["data/tokens"] for row in run.metrics] == [24 * 8 * step for step in range(1, 13)]
    assert run.metrics[-1]["data/code/epoch"] > run.metrics[-1]["data/web/epoch"] > 0
    assert not run.status.caveats


@pytest.mark.parametrize("what", ["changed", "vanished"])
def test_a_file_that_differs_at_a_resume_is_named_and_loses_nothing(workspace, what):
    run = workspace.job(**RECORDS).run(Fault(action="stop", step=3), in_process=True)
    file = workspace.folder / "data/0002.jsonl"
    content = file.read_bytes()
    file.unlink() if what == "vanished" else file.write_bytes(content.replace(b"44", b"45"))

    with pytest.raises(InputError, match=f"data/0002.jsonl has {what}"):
        run.resume(in_process=True)
    assert run.weights()
    file.write_bytes(content)
    assert_same_bits(run.resume(in_process=True), workspace.run_in_process(**RECORDS))


def test_a_bad_record_fails_the_run_once_its_steps_are_saved(workspace):
    with (workspace.folder / "data/0003.jsonl").open("a") as file:
        file.write("{oops\n")
    run = workspace.job(**RECORDS, checkpoint=None)

    with pytest.raises(InputError, match=r"0003\.jsonl, line 26"):
        run.run(in_process=True)
    assert run.saved_steps == [run.status.step] != [0]


def test_a_loss_that_is_not_finite_names_the_records(workspace):
    with pytest.raises(RunError, match=r"The loss is inf .*data/0003\.jsonl \(record 3\)"):
        workspace.run_in_process(**RECORDS | {"recipe": "streamed.py:Diverging"})


def test_the_plan_shows_the_sources(workspace):
    job, by_epochs = workspace.job(**MIXED, ranks=2).job, workspace.job("epochs", **RECORDS | EPOCHS).job
    sources = orchestrator.plan(job).to_json()["sources"]
    nbytes = sum(file.stat().st_size for file in (workspace.folder / "data").iterdir())

    assert [(each["split"], each["name"], each["weight"]) for each in sources] == [
        ("train", "code", 1),
        ("train", "web", 3),
        ("eval", "eval", None),
    ]
    assert (sources[1]["files"], sources[1]["bytes"], sources[1]["lanes"]) == (4, nbytes, 5)
    console = Console(file=io.StringIO(), width=100)
    console.print(render_plan(orchestrator.plan(job)), render_plan(endless := orchestrator.plan(by_epochs)))
    lines = [line.split() for line in console.file.getvalue().splitlines()]
    assert ["train", "web", "4", f"{nbytes / 1024:.1f}", "KiB", "5", "75%"] in lines
    assert ["epochs:", "2", "epochs", "on", "1", "rank", "(processes,", "fp32)"] in lines
    assert endless.to_json()["steps"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            RECORDS | {"steps": None, "epochs": 1},
            "needs the run's length in steps, and with data that has no",
        ),
        (RECORDS | {"batching": {"kind": "dynamic", "max_tokens": 9}}, "every rank would have to read all"),
        (RECORDS | {"batching": {"shuffle": False}}, "data.shuffle_buffer cannot apply"),
        (RECORDS | {"batching": {"size": 101, "drop_last": True}}, "drop_last leaves no step"),
        (RECORDS | {"params": {"files": "date/*"}}, r"No data file matches date/\*"),
        (MIXED | EPOCHS, "epochs counts epochs, but .* is a mixture"),
        (MIXED | {"checkpoint": {"every": "1 epoch"}}, "checkpoint.every counts epochs"),
        ({"data": {"lanes": 2}}, "data.lanes is for a Stream"),
        ({"recipe": "streamed.py:Weighted"}, "sample_weights.* has no length"),
        ({"recipe": "streamed.py:Curriculum"}, "context.step was used while the data was read"),
    ],
)
def test_what_cannot_work_is_refused(workspace, settings, message):
    with pytest.raises(InputError, match=message):
        workspace.run_in_process(**settings)


def test_the_lanes_cannot_change(workspace):
    run = workspace.job(**RECORDS).run(Fault(action="stop", step=1), in_process=True)
    with pytest.raises(InputError, match=r"cannot change on resume: data\.lanes"):
        run.resume(overrides=["data.lanes=3"], in_process=True)


def test_another_iterable_says_what_it_costs_and_resumes(workspace):
    settings = {"recipe": "streamed.py:Generated"}
    run = workspace.job(**settings).run(Fault(action="stop", step=5), in_process=True).resume(in_process=True)

    assert_same_bits(run, workspace.run_in_process(**settings))
    assert "reads the epoch again up to where the run is" in texts(run, "note")
    assert not run.status.caveats


def upload(workspace, bucket):
    for file in [*workspace.folder.glob("[dc]*/0*"), workspace.folder / "held-out.jsonl"]:
        open_store(bucket.url).put(str(file.relative_to(workspace.folder)), file.read_bytes())
    return MIXED | {"params": {"root": bucket.url}, "env": bucket.env}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_a_run_from_s3_keeps_its_bits_through_everything(workspace, s3):  # noqa: F811
    settings = upload(workspace, s3) | {"steps": 16}
    rough = {"ranks": 2, "data": MIXED["data"] | {"workers": 1}, "recovery": {"heartbeat_timeout": "5s"}}
    run = workspace.job(**settings | rough).run(
        Fault(action="kill", step=2, phase="forward", rank=1),
        Fault(action="wait_for_all_workers", step=3),
        Fault(action="freeze", step=5, phase="reduce", rank=0),
        Fault(action="resize", step=7, resize_to=3),
        Fault(action="kill", step=10, phase="update", rank=2),
        Fault(action="stop", step=13),
    )
    assert run.status.step == 13
    run.resume()

    assert_same_bits(run, workspace.run_in_process(**settings))
    assert len(run.events("failure")) == 3
    assert (run.status.time.redone, run.status.caveats) == (0, ())


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize("workers", [exhaustive(0), 1])
def test_a_slow_store_is_waiting_for_data_and_no_stall(workspace, s3, workers):  # noqa: F811
    data = {"data": MIXED["data"] | {"workers": workers}}
    run = workspace.job(**upload(workspace, s3) | data, recovery={"stall_timeout": "3s"})
    training = threading.Thread(target=run.run)

    def after_the_first_step(request):
        return "/code/0" in request.path and (status := run.status) and status.step > 0

    with s3.failing("silence", after_the_first_step):
        training.start()
        status = run.wait_for(lambda status: any("waiting for data" in each for each in status.advice))
    training.join()

    assert status.ranks[0].health == "starved"
    assert (run.status.state, run.status.restarts) == ("succeeded", 0)


@pytest.mark.usefixtures("ray_address")
def test_survivors_finish_a_recipes_own_step_with_the_lost_ranks_samples(workspace):
    settings = (
        RECORDS | EPOCHS | {"recipe": "streamed.py:TwoPasses", "evaluate": {"splits": ["eval", "other"]}}
    )
    run = workspace.job(**settings, ranks=2).run(
        Fault(action="kill", step=3, phase="forward", rank=1, call=3)
    )

    assert_same_bits(run, workspace.run_in_process(**settings))
    assert run.metrics[-1]["eval/in_order"] == run.metrics[-1]["eval/other/in_order"] == 1
    assert run.status.time.redone == 0


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_a_sharded_run_keeps_its_bits_across_a_kill_a_stop_and_a_resize(workspace):
    job = MIXED | {"steps": 6, "backend": "threads"}
    run = workspace.job(**job | layout(2, shard=True))
    run.run(Fault(action="kill", step=2, phase="forward", rank=1), Fault(action="stop", step=3))

    assert_same_bits(run.resume(overrides=["ranks=3"]), workspace.run_in_process(**job))


@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    "settings",
    [exhaustive(layout(2)), exhaustive(layout(4, pipeline=2, tensor=2))],
    ids=name_of,
)
def test_every_layout_trains_on_the_same_samples(workspace, settings):
    job = MIXED | {"steps": 6, "backend": "threads", "optimizer": {"kind": "sgd"}}
    run = workspace.job(**job | settings).run(Fault(action="stop", step=3)).resume()

    assert run.metrics == [pytest.approx(row, rel=2e-4) for row in workspace.run_in_process(**job).metrics]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_a_ray_data_dataset_gives_each_row_once_across_a_stop(workspace):
    run = workspace.job(**EPOCHS, recipe="streamed.py:FromRayData", evaluate=None)
    run.run(Fault(action="stop", step=2)).resume()

    assert [row["id"] for row in run.metrics] == [11.5, 35.5, 53.5] * 2
    assert not run.status.caveats


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    "settings",
    [MIXED | {"data": MIXED["data"] | {"workers": 1}}, RECORDS | {"recipe": "streamed.py:TwoPasses"}],
)
def test_audits_and_skipped_steps_change_no_bit(workspace, settings):
    run = workspace.job(ranks=3, guard={"audit": 0.5}, skip_steps="4-5", **settings)
    run.run(Fault(action="kill", step=7, phase="reduce", rank=1))

    assert_same_bits(run, workspace.run_in_process(skip_steps="4-5", **settings))
    assert (run.events("audit"), run.status.caveats) == ([], ())

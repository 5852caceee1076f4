"""A replayed step is the step that the run took."""

import json
import math
import shutil

import pytest
import torch
from torch.utils.data import default_collate

import orchestrator
from orchestrator import InputError
from orchestrator.protocol.faults import Fault
from orchestrator.reporting.replay_view import describe_replay
from tests.explaining.common import IN_ORDER, assert_matches, contents, edit_sample, replay
from tests.features.plain import BARE, built, stop, whole_batches
from tests.recipes.toys import Plain, samples_used
from tests.streams.engine import write, write_numbered
from tests.workspace import ROOT, Run

PLATEAU = {"kind": "plateau", "initial_lr": 0.3, "factor": 0.5, "patience": 0}
ONLY_THE_LAST = {"every": 100, "keep": 1}


def test_one_rank_matches_a_run_that_had_three_ranks_and_two_kills(workspace, ray_address):
    run = workspace.job(recipe="explained.py:Writing", ranks=3, profile={"start": 7}).run(
        Fault(action="kill", rank=1, step=5, phase="forward"),
        Fault(action="wait_for_all_workers", step=6),
        Fault(action="kill", rank=0, step=7, phase="reduce"),
    )
    before = contents(run.path)

    result = replay(run, 8, overrides=["ranks=1"], in_process=False)

    assert_matches(result, from_step=4)
    samples = [index for each in result.micro_batches for index in each.samples]
    assert sorted(samples) == samples_used(run.metrics[7])
    assert replay(run, 8) == result
    assert contents(run.path) == before


def test_an_edited_sample_is_a_mismatch_in_its_micro_batch(workspace):
    run = workspace.run_in_process(recipe="explained.py:Editable", batching=IN_ORDER, steps=4)
    assert_matches(replay(run, 3), from_step=0)
    edit_sample(workspace, 57)

    done = workspace.cli("replay", "alone", "--step", 3, "--in-process", "--json")
    later = replay(run, 4)

    answer = json.loads(done.stdout)
    assert (done.returncode, answer["step"], answer["match"]) == (1, 3, False)
    assert answer["mismatch"]["micro_batches"] == [2]
    assert answer["micro_batches"][2].keys() >= {"samples", "loss", "grad_norm"}
    assert answer["micro_batches"][2]["samples"] == [56, 57, 58, 59]
    assert (later.match, later.mismatch.step, later.mismatch.micro_batches) == (False, 3, (2,))
    assert {"Micro-batch 2 differs.", "To see its samples, replay with --step 3."} <= {
        *describe_replay(later)
    }


def test_the_losses_and_norms_are_those_of_a_plain_loop(workspace):
    settings = {"batching": IN_ORDER, "optimizer": {"kind": "sgd", "lr": 0.1}, "steps": 3}
    run = workspace.run_in_process(recipe="toys.py:Plain", **BARE | settings)

    result = replay(run, 3)

    model, samples = built(recipe := Plain()), recipe.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def backward(batch):
        model.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(batch["inputs"]), batch["targets"])).backward()
        return loss.item(), {name: each.grad.norm().item() for name, each in model.named_parameters()}

    *earlier, last = whole_batches(recipe, 3)
    for batch in earlier:
        backward(batch)
        optimizer.step()
    for start, found in zip(range(48, 72, 4), result.micro_batches, strict=True):
        loss, norms = backward(default_collate([samples[start + n] for n in range(4)]))
        assert found.samples == tuple(range(start, start + 4))
        assert (found.loss, found.grad_norm) == pytest.approx((loss, math.hypot(*norms.values())), 1e-5)
    expected = sorted(backward(last)[1].items(), key=lambda pair: -pair[1])
    assert [(each.parameter, pytest.approx(each.norm, 1e-5)) for each in result.largest_gradients] == expected


def test_evaluations_that_change_the_state_are_redone(workspace):
    settings = {"schedule": PLATEAU, "evaluate": {"every": 1}, "checkpoint": ONLY_THE_LAST}
    run = workspace.run_in_process(recipe="scored.py:Shrinking", **settings)

    assert run.metrics[-1]["lr"] < 0.3
    assert_matches(replay(run, 12), from_step=0)


def test_each_step_is_replayed_with_the_settings_and_code_that_took_it(workspace):
    """The first launch ends with an evaluation that changes the weights, and no checkpoint of it is left."""
    run = workspace.run_in_process(recipe="scored.py:Shrinking", steps=3, checkpoint=ONLY_THE_LAST)
    run.resume(stop(5), overrides=["steps=8", "schedule.initial_lr=0.05"], in_process=True)
    source = workspace.folder / "toys.py"
    source.write_text(source.read_text().replace("nn.Dropout(0.2)", "nn.Dropout(0.4)"))
    orchestrator.run(run.job, overrides=["steps=8", "schedule.initial_lr=0.05"], in_process=True)
    before = contents(run.path.parent)

    assert run.saved_steps == [8]
    for step in (3, 7):
        assert_matches(replay(run, step), from_step=0)
    as_it_is_now = orchestrator.replay(run.job, step=2, in_process=True)

    assert (as_it_is_now.match, as_it_is_now.mismatch.step) == (False, 1)
    assert "code as it is now" in as_it_is_now.notes[0]
    assert contents(run.path.parent) == before


def test_a_fork_is_replayed_on_both_sides_of_its_start(workspace):
    run = workspace.run_in_process(steps=6)
    orchestrator.fork(run.path, "fork", from_step=4, overrides=["optimizer.clip_norm=0.1"])
    fork = Run(None, run.path.with_name("fork")).resume(in_process=True)

    assert_matches(replay(fork, 3), from_step=0)
    assert_matches(replay(fork, 6), from_step=4)


def test_a_damaged_checkpoint_is_passed_over(workspace, unbroken, capfd):
    run = Run(None, shutil.copytree(unbroken.path, workspace.folder / "copy"))
    (file,) = run.path.glob("checkpoints/step-00000008-*/rank-0.safetensors")
    file.write_bytes(file.read_bytes()[:-8] + bytes(range(8)))

    assert_matches(replay(run, 10), from_step=4)
    assert "The checkpoint at step 8 is damaged" in capfd.readouterr().err


def test_each_backward_call_of_a_train_step_is_listed(workspace):
    run = workspace.run_in_process(recipe="own_steps.py:Gan", params={"noisy": True}, steps=2, **BARE)

    result = replay(run, 2)

    assert_matches(result, from_step=0)
    (second,) = result.later_calls
    for name, call in (("critic_loss", result), (second.function, second)):
        assert sum(each.loss for each in call.micro_batches) / 6 == pytest.approx(run.metrics[1][name])
    assert all(each.parameter.startswith("critic.") for each in result.largest_gradients)


def test_a_loss_over_the_whole_step_counts_the_parameters_that_it_uses_itself(workspace, monkeypatch):
    monkeypatch.setattr("orchestrator.trainer.replay.observed_passes._LARGEST_GRADIENTS", 100)
    run = workspace.run_in_process(recipe="own_steps.py:InfoNce", steps=2, **BARE)

    result = replay(run, 2)

    assert_matches(result, from_step=0)
    assert {each.loss for each in result.micro_batches} == {None}
    norms = {each.parameter: each.norm for each in result.largest_gradients}
    assert norms["log_scale"] > 0
    assert math.hypot(*norms.values()) == pytest.approx(run.metrics[1]["grad_norm"], 1e-5)


def test_a_streams_samples_are_named_by_file_and_record(workspace):
    write_numbered(workspace.folder / "data", [50, 50])
    write(workspace.folder / "held-out.jsonl", [{"id": n} for n in range(5)])
    run = workspace.run_in_process(recipe="streamed.py:Records", data={"shuffle_buffer": 10}, steps=7)

    result = replay(run, 7)

    assert_matches(result, from_step=4)
    names = [name.rpartition("/")[2] for each in result.micro_batches for name in each.samples]
    ids = [50 * int(name[:4]) + int(name.split()[-1].rstrip(")")) - 1 for name in names]
    assert sum(ids) / len(ids) == pytest.approx(run.metrics[6]["id"])


def test_a_skipped_step_is_skipped_again(workspace):
    run = workspace.run_in_process(steps=3, skip_steps=[2], guard={"audit": 1})

    result = replay(run, 2)

    assert_matches(result, from_step=0)
    assert (result.micro_batches, [each.reason for each in result.skips]) == ((), ["skip_steps"])
    assert list(describe_replay(result))[-1] == "Step 2 matches the record, bit for bit."


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_from_before_fingerprints_is_compared_by_its_losses(name, tmp_path):
    run = Run(None, shutil.copytree(ROOT / "tests/compatibility" / name / "run", tmp_path / "run"))

    result, recorded = replay(run, 5), run.metrics[4]["loss"]

    assert (result.compared_by, result.from_step) == ("loss", 4)
    assert result.loss == pytest.approx(recorded, rel=1e-4)  # Another processor may have recorded it.
    assert result.match == (result.loss == recorded)
    assert replay(run, 5, overrides=["precision=bf16"]).match is False


def test_a_mismatch_mentions_another_platform(workspace):
    run = workspace.run_in_process(recipe="explained.py:Editable", batching=IN_ORDER, steps=1)
    file = run.path / "owners/000001/launch.json"
    launch = json.loads(file.read_text())
    launch["platform"]["torch"] = "1.0"
    file.write_text(json.dumps(launch))
    assert replay(run, 1).notes == ()
    edit_sample(workspace, 0)

    assert f"torch {torch.__version__} instead of 1.0" in replay(run, 1).notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 0}, "--step is 0, but alone has taken 12 steps. Give a step from 1 to 12."),
        ({"step": 13}, "--step is 13, but alone has taken 12 steps. Give a step from 1 to 12."),
        ({"step": "3"}, "--step is '3'"),
        ({"step": 3, "overrides": ["seed=5"]}, "This cannot change in a replay: seed: 0 -> 5."),
        ({"step": 3, "overrides": ["rnaks=1"]}, "Did you mean ranks?"),
        ({"step": 3, "run": "nowhere"}, "There is no run nowhere"),
    ],
)
def test_bad_input_is_refused(unbroken, arguments, message):
    with pytest.raises(InputError) as raised:
        orchestrator.replay(**{"run": unbroken.path, "in_process": True} | arguments)

    assert message in str(raised.value)


def test_breakpoint_gives_a_working_pdb(workspace):
    workspace.run_in_process(recipe="explained.py:Stopping", batching=IN_ORDER, steps=3)
    (workspace.folder / "debug").touch()

    done = workspace.cli("replay", "alone", "--step", 3, "--in-process", input="p batch['index']\ncontinue\n")

    assert "tensor([56, 57, 58, 59])" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Step 3 matches the record, bit for bit.")


def test_a_sample_that_cannot_be_loaded_is_left_out_again(workspace):
    settings = {"batching": IN_ORDER, "steps": 3, "evaluate": None, "guard": {"bad_samples": 5}}
    run = workspace.run_in_process(recipe="explained.py:Unreadable", **settings)

    result = replay(run, 3)

    assert_matches(result, from_step=0)
    assert [each.sample for each in result.skips] == ["52", "53", "54", "55", "57"]
    assert [index for each in result.micro_batches for index in each.samples] == [
        index for index in range(48, 72) if index not in (52, 53, 54, 55, 57)
    ]

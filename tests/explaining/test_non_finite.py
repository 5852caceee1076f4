"""A replay says where a value that is not finite came from."""

import json

import pytest

import orchestrator
from orchestrator import InputError, RunError
from orchestrator.trainer.replay.causes import FINITE, Sighting, explain_whole_loss
from tests.explaining.common import IN_ORDER, assert_matches, replay
from tests.features.plain import BARE

FLAWED = BARE | {"recipe": "explained.py:Flawed", "batching": IN_ORDER, "steps": 4}


def failed_run(workspace, **settings):
    run = workspace.job(**FLAWED | settings)
    with pytest.raises(RunError, match="at step 3"):
        run.run(in_process=True)
    return run


@pytest.mark.parametrize(
    ("flaw", "module", "words"),
    [
        ("module", "root", "is root (Root), which gives nan"),
        ("input", "first", "The input was already not finite: batch['inputs'] holds nan."),
        ("loss", None, "the loss is inf, though no input and no module's output explains it"),
        ("gradient", None, "with such a gradient is last.bias"),
    ],
)
def test_the_failed_step_names_its_cause(workspace, flaw, module, words):
    result = replay(failed_run(workspace, params={"flaw": flaw}), 3)

    cause = result.non_finite
    assert (result.match, result.compared_by) == (True, "error")
    assert (cause.micro_batch, cause.source, cause.module) == (2, flaw, module)
    assert words in cause.text


def test_a_mask_is_passed_over_even_if_no_micro_batch_is_healthy(workspace):
    run = failed_run(workspace, params={"flaw": "module", "at": list(range(48, 72))})

    done = workspace.cli("replay", "run", "--step", 3, "--in-process", "--json")

    answer = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, answer["non_finite"]["module"]) == (0, "root")
    assert answer["micro_batches"][0]["loss"] is None
    assert replay(run, 2).non_finite is None
    with pytest.raises(InputError, match="has taken 2 steps, and failed in step 3"):
        replay(run, 4)


def test_minus_infinity_is_the_cause_if_nothing_finite_follows_it():
    log, linear = Sighting("module", "log", "-inf", "Log"), Sighting("module", "linear", "nan", "Linear")

    assert explain_whole_loss({0: [log, linear]}).module == "log"
    assert explain_whole_loss({0: [log, FINITE, linear]}).module == "linear"


def test_mended_code_no_longer_fails(workspace):
    run = failed_run(workspace, params={"flaw": "module"})
    source = workspace.folder / "explained.py"
    source.write_text(source.read_text().replace("x.sqrt()", "x.abs().sqrt()"))

    result = orchestrator.replay(run.job, step=3, in_process=True)

    assert (result.match, result.error, result.non_finite) == (False, None, None)


def test_a_step_that_was_skipped_names_its_cause(workspace):
    run = failed_run(workspace, params={"flaw": "module"}, checkpoint={"keep": 1})
    run.resume(overrides=["guard.non_finite=skip"], in_process=True)

    result = replay(run, 3)

    assert_matches(result, from_step=0)
    assert (result.non_finite.module, result.skips[0].reason) == ("root", "non_finite")


@pytest.mark.parametrize("policy", ["fail", "skip"])
def test_a_loss_over_the_whole_step_names_its_cause(workspace, policy):
    settings = {"recipe": "explained.py:FlawedWhole", "guard": {"non_finite": policy}}
    run = (
        failed_run(workspace, **settings)
        if policy == "fail"
        else workspace.run_in_process(**FLAWED | settings)
    )

    result = replay(run, 3)

    assert (result.match, result.non_finite.micro_batch, result.non_finite.module) == (True, 2, "right.0")
    assert result.micro_batches[2].samples == (56, 57, 58, 59)


def test_the_micro_batch_is_found_after_one_that_was_left_out(workspace):
    settings = {"params": {"flaw": "module", "at": [61]}, "guard": {"bad_samples": 5}}
    result = replay(failed_run(workspace, recipe="explained.py:FlawedAndUnreadable", **settings), 3)

    assert result.non_finite.module == "root"
    assert 61 in result.micro_batches[result.non_finite.micro_batch].samples


def test_a_resume_that_never_began_does_not_hide_the_failure(workspace):
    run = failed_run(workspace, params={"flaw": "module"})
    with pytest.raises(InputError, match="misspelt"):
        run.resume(overrides=["params.misspelt=1"], in_process=True)

    assert replay(run, 3).match

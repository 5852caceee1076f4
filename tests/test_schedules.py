import json

import pytest
import torch
from torch.optim import lr_scheduler

from orchestrator.errors import InputError
from orchestrator.schedules import LrSchedule, LrSchedulerRecordItem
from orchestrator.spec import Job

LINEAR = {"kind": "linear", "initial_lr": 0.9, "final_lr": 0.5, "num_iters": 4}
COSINE = {"kind": "cosine", "initial_lr": 0.5, "min_lr": 0.1, "num_iters": 2}
EXPONENTIAL = {"kind": "exponential", "initial_lr": 0.8, "gamma": 0.1}
NOAM = {"kind": "noam", "factor": 2, "warmup_steps": 4, "model_size": 16}
CONSTANT = {"kind": "constant", "lr": 0.4}
COMPOSED = {"kind": "composed", "schedules": [LINEAR, COSINE]}
NESTED = {"kind": "composed", "reduce": "sum", "schedules": [COMPOSED, CONSTANT]}


def build(settings, horizon=100):
    return LrSchedule(Job(name="a", recipe="a:A", steps=1, schedule=settings).schedule, horizon)


def curve(schedule, length):
    return [schedule.lr_at(t) for t in range(length)]


@pytest.mark.parametrize(
    ("settings", "lrs"),
    [
        (LINEAR, [0.9, 0.8, 0.7, 0.6, 0.5, 0.5]),
        (LINEAR | {"initial_lr": 0.01, "final_lr": 0.04, "num_iters": 3}, [0.01, 0.02, 0.03, 0.04, 0.04]),
        (COSINE | {"restart": True}, [0.5, 0.3, 0.1, 0.5]),
        (EXPONENTIAL, [0.8, 0.08, 0.008, 0.0008, 0.00008]),
    ],
)
def test_the_reference_values_of_burn(settings, lrs):
    assert curve(build(settings), len(lrs)) == pytest.approx(lrs, abs=1e-10)


@pytest.mark.parametrize(
    ("settings", "lrs"),
    [
        (COSINE, [0.5, 0.3, 0.1, 0.1, 0.1]),
        (NOAM, [1 / 16, 2 / 16, 3 / 16, 4 / 16, 0.5 / 5**0.5, 0.5 / 6**0.5]),
        (CONSTANT | {"warmup_steps": 4}, [0.1, 0.2, 0.3, 0.4, 0.4, 0.4]),
        (LINEAR | {"warmup_steps": 3}, [0.3, 0.6, 0.9, 0.9, 0.8, 0.7, 0.6, 0.5, 0.5]),
        (EXPONENTIAL | {"warmup_steps": 2}, [0.4, 0.8, 0.8, 0.08]),
        (COSINE | {"warmup_steps": 2, "decay_start": 4}, [0.25, 0.5, 0.5, 0.5, 0.5, 0.3, 0.1, 0.1]),
        (COSINE | {"warmup_steps": 2, "restart": True}, [0.25, 0.5, 0.5, 0.3, 0.1, 0.5, 0.3]),
        (COMPOSED, [0.45, 0.24, 0.07]),
        (COMPOSED | {"reduce": "sum"}, [1.4, 1.1, 0.8]),
        (COMPOSED | {"reduce": "avg"}, [0.7, 0.55, 0.4]),
        (NESTED, [0.85, 0.64, 0.47]),
    ],
)
def test_values_worked_out_from_the_definitions(settings, lrs):
    assert curve(build(settings), len(lrs)) == pytest.approx(lrs, abs=1e-12)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        (LINEAR | {"num_iters": 30}, lambda sgd: lr_scheduler.LinearLR(sgd, 1.0, 0.5 / 0.9, 30)),
        (COSINE | {"num_iters": 50}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 50, 0.1)),
        (EXPONENTIAL | {"gamma": 0.9}, lambda sgd: lr_scheduler.ExponentialLR(sgd, 0.9)),
        (
            COSINE | {"num_iters": 40, "warmup_steps": 10},
            lambda sgd: lr_scheduler.SequentialLR(
                sgd,
                [lr_scheduler.LinearLR(sgd, 0.1, 1.0, 9), lr_scheduler.CosineAnnealingLR(sgd, 40, 0.1)],
                [10],
            ),
        ),
    ],
)
def test_the_schedulers_of_torch_agree(settings, reference):
    sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=settings["initial_lr"])
    scheduler, lrs = reference(sgd), []
    for _ in range(51):
        lrs.append(sgd.param_groups[0]["lr"])
        sgd.step()
        scheduler.step()
    assert curve(build(settings), 51) == pytest.approx(lrs, rel=1e-9)


def test_num_iters_defaults_to_the_steps_that_remain():
    open_ended = LINEAR | {"num_iters": None, "warmup_steps": 1, "decay_start": 2}
    assert curve(build(open_ended, horizon=6), 8) == pytest.approx([0.9, 0.9, 0.9, 0.8, 0.7, 0.6, 0.5, 0.5])
    assert curve(build(open_ended, horizon=1), 5) == pytest.approx([0.9, 0.9, 0.9, 0.5, 0.5])
    assert build(open_ended).needs_horizon
    assert build(COMPOSED | {"schedules": [NOAM, open_ended]}).needs_horizon
    assert not any(build(settings).needs_horizon for settings in (LINEAR, EXPONENTIAL, NOAM, NESTED))


@pytest.mark.parametrize(
    ("settings", "tags"),
    [
        (LINEAR, ["Linear"]),
        (COSINE, ["Cosine"]),
        (EXPONENTIAL, ["Exponential"]),
        (NOAM, ["Noam"]),
        (CONSTANT, ["Linear"]),
        (COMPOSED, ["Linear", "Cosine"]),
        (NESTED, ["Linear", "Cosine", "Linear"]),
    ],
)
def test_records_load_into_a_newly_built_schedule(settings, tags):
    saved = [record.to_json() for record in build(settings).records(3)]
    assert [json.loads(text) for text in saved] == [{"kind": tag, "position": 3} for tag in tags]
    records = [LrSchedulerRecordItem.from_json(text) for text in saved]
    assert [type(record) for record in records] == [getattr(LrSchedulerRecordItem, tag) for tag in tags]
    assert build(settings).position(records) == 3


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (LINEAR, COSINE, "is Linear, but the job's is Cosine"),
        (COMPOSED, NESTED, "composed of 2 .* composed of 3"),
        (COMPOSED, COMPOSED | {"schedules": [COSINE, LINEAR]}, r"\(Linear, Cosine\).*\(Cosine, Linear\)"),
    ],
)
def test_records_of_another_schedule_are_refused_naming_both(saved, loaded, message):
    with pytest.raises(InputError, match=message):
        build(loaded).position(build(saved).records(3))


def test_children_must_agree_on_the_position():
    records = [LrSchedulerRecordItem.Linear(position=1), LrSchedulerRecordItem.Cosine(position=2)]
    with pytest.raises(InputError, match="disagree"):
        build(COMPOSED).position(records)


def test_records_compare_by_value():
    record = LrSchedulerRecordItem.Noam(position=3)
    assert {record, LrSchedulerRecordItem(kind="Noam", position=3)} == {record}
    assert record != LrSchedulerRecordItem.Noam(position=4)
    assert record != LrSchedulerRecordItem.Linear(position=3)


@pytest.mark.parametrize("text", ['{"kind": "Step", "position": 1}', '{"kind": "Noam", "position": -1}', "{"])
def test_a_damaged_record_is_refused(text):
    with pytest.raises(ValueError, match="LrSchedulerRecordItem"):
        LrSchedulerRecordItem.from_json(text)

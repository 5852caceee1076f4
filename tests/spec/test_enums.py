import json
import pickle

import pytest

from orchestrator.spec import MlBatchingKind, StepMarkerLocation, TrainingSchedulerBackend

LABELS = {
    TrainingSchedulerBackend: ["threads", "processes"],
    MlBatchingKind: ["none", "fixed", "micro-batch", "dynamic", "adaptive"],
    StepMarkerLocation: ["entry", "top-level-while-loop", "none", "second-level-while-loop"],
}
MEMBERS = [member for enum in LABELS for member in enum]


@pytest.mark.parametrize(("enum", "labels"), LABELS.items())
def test_members_print_their_labels_and_sort_as_declared(enum, labels):
    members = sorted(set(enum))
    assert [member.as_str() for member in members] == labels
    assert [str(member) for member in members] == [f"{member}" for member in members] == labels
    first, second = members[:2]
    assert first < second and first <= second and second > first and second >= first
    assert not first >= second


@pytest.mark.parametrize("member", MEMBERS)
def test_every_spelling_parses(member):
    label, enum = member.as_str(), type(member)
    for text in (label, label.upper(), member.name, label.replace("-", " "), label.title().replace("-", "")):
        assert enum.parse(text) is enum(text) is member


@pytest.mark.parametrize("member", MEMBERS)
def test_members_survive_json_and_pickle(member):
    assert json.loads(member.to_json()) == member.as_str()
    assert type(member).from_json(member.to_json()) is member
    assert type(member).from_json(json.dumps(member)) is member
    assert pickle.loads(pickle.dumps(member)) is member


def test_an_unknown_label_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'fibers'.*threads, processes"):
        TrainingSchedulerBackend.parse("fibers")


def test_step_markers_have_the_numbers_and_names_of_xla():
    xla = {
        0: "STEP_MARK_AT_ENTRY",
        1: "STEP_MARK_AT_TOP_LEVEL_WHILE_LOOP",
        2: "STEP_MARK_NONE",
        3: "STEP_MARK_AT_SECOND_LEVEL_WHILE_LOOP",
    }
    assert {int(marker): marker.as_str_name() for marker in StepMarkerLocation} == xla
    for number, name in xla.items():
        assert StepMarkerLocation.from_str_name(name) is StepMarkerLocation(number)
        assert StepMarkerLocation.parse(name) is StepMarkerLocation(number)
    assert StepMarkerLocation.from_str_name("entry") is None
    assert [number for number in range(-2, 6) if StepMarkerLocation.is_valid(number)] == list(xla)

"""What the soak plans by default."""

from collections import Counter

import pytest

from orchestrator.planning import layout_of
from tests.soak.schedule import KINDS, SPARING_FAULTS, plan
from tests.soak.workloads import WORKLOADS, Part, parts


@pytest.fixture(scope="module")
def plans():
    return {part: plan(part) for part in parts()}


def test_there_are_a_thousand_faults_with_dozens_of_each_kind_and_every_variant(plans):
    faults = [fault for faults in plans.values() for fault in faults]
    counts = Counter(fault.kind for fault in faults)

    assert len(faults) >= 1000
    assert min(counts[kind] for kind in KINDS) >= 24
    assert {(fault.kind, fault.variant) for fault in faults} == {
        (kind, variant) for kind, (_, variants) in KINDS.items() for variant in variants
    }


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_gets_every_kind_that_keeps_its_bits(plans, workload):
    kinds = {fault.kind for part, faults in plans.items() if part.workload == workload for fault in faults}

    keeps_bits = layout_of(Part(workload, 0).job).same_bits_at_any_size
    assert set(KINDS) - kinds == (set() if keeps_bits else {"resize"})


def test_the_seed_decides_the_plan(plans):
    assert plan(Part("stream", 0)) == plans[Part("stream", 0)] != plan(Part("stream", 2))


def test_the_first_faults_spare_the_controller_and_rank_0(plans):
    for fault in (fault for faults in plans.values() for fault in faults[:SPARING_FAULTS]):
        assert fault.rank > 0 and not fault.kind.startswith(("controller", "node"))
        assert all(each.pauses or 0 not in each.ranks for each in fault.injected)


def test_no_two_injected_faults_of_a_part_read_alike(plans):
    """A part knows by the text of an event which fault has fired."""
    for faults in plans.values():
        texts = [str(each) for fault in faults for each in fault.injected]
        assert len(texts) == len(set(texts))

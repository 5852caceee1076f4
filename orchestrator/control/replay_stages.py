"""Divides a replay into stages, one for each set of settings and code that took some of its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from orchestrator.control.launch_request import LaunchRequest
from orchestrator.planning import layout_of
from orchestrator.planning.arithmetic import with_its_arithmetic
from orchestrator.runs.launches import LaunchSteps
from orchestrator.runs.records import Launch
from orchestrator.spec import Job, compare_jobs

# A resume may change these freely, but they can still change a step, as by rounding or by an evaluation.
_MAY_CHANGE_A_STEP = ("checkpoint.best", "env", "evaluate", "exact", "guard", "parallel", "resources")


@dataclass(frozen=True)
class Stage:
    request: LaunchRequest
    launches: tuple[LaunchSteps, ...]

    @property
    def last_step(self) -> int:
        return self.launches[-1].last_step

    def rounds_alike(self, ranks: int, recorded_ranks: set[int]) -> bool:
        """Whether a replay on `ranks` ranks makes the additions of the run, which had `recorded_ranks`."""
        now = self.request.running_job
        return all(
            (layout_of(then).same_bits_at_any_size and layout_of(now).same_bits_at_any_size)
            or (_split_of(then) == _split_of(now) and recorded_ranks == {ranks})
            for then in self.recorded_jobs
        )

    @property
    def recorded_jobs(self) -> list[Job]:
        return [with_its_arithmetic(each.launch.job, each.launch.pins) for each in self.launches]


def plan_stages(
    launches: Sequence[LaunchSteps], request_for: Callable[[Launch], LaunchRequest]
) -> list[Stage]:
    stages: list[Stage] = []
    for each in launches:
        request = request_for(each.launch)
        if stages and _takes_same_steps(stages[-1].request, request):
            stages[-1] = replace(stages[-1], launches=(*stages[-1].launches, each))
        else:
            stages.append(Stage(request, (each,)))
    return stages


def _takes_same_steps(one: LaunchRequest, other: LaunchRequest) -> bool:
    return (one.code.digest, one.pins) == (other.code.digest, other.pins) and all(
        change.setting == "name"
        or (change.effect == "none" and not change.setting.startswith(_MAY_CHANGE_A_STEP))
        for change in compare_jobs(one.job, other.job)
    )


def _split_of(job: Job) -> object:
    return layout_of(job).name, job.parallel

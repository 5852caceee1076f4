"""Decides which updates a run skips, from nothing but a step's results and the state before it."""

import math
import statistics
from collections import Counter

from orchestrator.checkpoint.manifest import GuardState
from orchestrator.errors import RunError
from orchestrator.runs.skips import Skip
from orchestrator.spec import Guard

# The norms of skipped steps count too, so a lasting rise is accepted after half of the window.
_WINDOW = 50
_LEAST_NORMS = 5
_MOST_NON_FINITE_IN_A_ROW = 100


class UpdateGuard:
    """Follows one step. After the first backward pass that it refuses, the step makes no further update."""

    def __init__(self, settings: Guard, before: GuardState, step: int) -> None:
        self._settings, self._before, self._step = settings, before, step
        self._norms: dict[str, tuple[float, ...]] = {}
        self._calls: Counter[str] = Counter()
        self._has_checked = False
        self.skip: Skip | None = None

    def check(self, function: str, norm: float, non_finite_loss: str | None) -> None:
        """Judges a backward pass of the named function. `non_finite_loss` describes such a loss, if any."""
        self._has_checked = True
        if self.skip:
            return
        if non_finite_loss or not math.isfinite(norm):
            self._skip_non_finite(non_finite_loss or "the gradient is not finite")
        elif self._settings.spike:
            self._check_for_spike(function, norm, self._settings.spike)

    def after_step(self) -> GuardState:
        before = self._before
        in_a_row = before.non_finite_in_a_row + 1 if self.skip and self.skip.reason == "non_finite" else 0
        if not (self._has_checked and (self._norms or in_a_row != before.non_finite_in_a_row)):
            return before
        return GuardState(norms=before.norms | self._norms, non_finite_in_a_row=in_a_row)

    def _skip_non_finite(self, problem: str) -> None:
        if self._before.non_finite_in_a_row + 1 >= _MOST_NON_FINITE_IN_A_ROW:
            raise RunError(
                f"At step {self._step}, {problem}. That makes {_MOST_NON_FINITE_IN_A_ROW} such steps in a "
                "row, so skipping does not help. Resume from an earlier checkpoint, with a lower LR."
            )
        self.skip = Skip(step=self._step, reason="non_finite", detail=problem)

    def _check_for_spike(self, function: str, norm: float, factor: float) -> None:
        # The losses of a recipe's own step may differ in scale, so each has its own median.
        self._calls[function] += 1
        key = f"{function} {self._calls[function]}"
        recent = self._before.norms.get(key, ())
        self._norms[key] = (*recent, norm)[-_WINDOW:]
        if len(recent) >= _LEAST_NORMS and norm >= factor * (median := statistics.median(recent)) > 0:
            detail = f"the gradient norm of {function} is {norm:.4g}, and its recent median is {median:.4g}"
            self.skip = Skip(step=self._step, reason="spike", detail=detail)

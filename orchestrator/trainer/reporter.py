"""Sends metrics rows to the controller, so that none is lost when a rank dies."""

import math
from collections import deque
from typing import Any

from torch import nn

from orchestrator.checkpoint.tensors import hash_tensor, is_dtensor
from orchestrator.comm.attempt import Attempt
from orchestrator.errors import InputError
from orchestrator.model.builder import named_tensors
from orchestrator.model.step_log import Logged, StepLog
from orchestrator.protocol.client import BATCHING_WINDOW_S
from orchestrator.protocol.messages import Media, StepMetrics, Train
from orchestrator.runs.outputs import OutputFolder
from orchestrator.runs.records import Row
from orchestrator.runs.rows import EvaluationRow, MetricsRow, StepRow


class MetricsReporter:
    """Only rank 0 sends rows. In case it dies, all ranks keep a row until the controller confirms it."""

    def __init__(self, model: nn.Module, step_log: StepLog, outputs: OutputFolder) -> None:
        self._model = model
        self._step_log = step_log
        self._outputs = outputs
        self.unconfirmed: deque[StepMetrics] = deque()

    def report(self, row: MetricsRow, attempt: Attempt, order: Train) -> None:
        """Reports a row, together with all that the recipe has logged and written since the last one."""
        timer, unconfirmed = attempt.timer, self.unconfirmed
        weights = None
        if order.trace_weights:
            weights = {names[0]: _hash_whole(tensor) for names, tensor in named_tensors(self._model).items()}
        values, media, refused = _with_logged(row, self._step_log.take())
        unconfirmed.append(
            StepMetrics(
                attempt=order.attempt,
                values=values,
                media=media,
                fingerprint=row.fingerprint,
                skips=row.skips,
                seconds=timer.step_s,
                pauses=timer.take_pauses(),
                weights=weights,
            )
        )
        if attempt.group.rank == 0:
            # Waking the controller for each very short step would take much of the step's time.
            is_short = attempt.group.size == 1 and (timer.step_s or math.inf) < BATCHING_WINDOW_S / 10
            attempt.client.send(unconfirmed[-1], may_wait=is_short and isinstance(row, StepRow))
        while unconfirmed and unconfirmed[0].row.step < attempt.client.recorded:
            unconfirmed.popleft()
        self._outputs.upload()
        if refused:  # The step is done, so its row had to be sent first.
            raise InputError(
                f"context.log() got a number called {refused[0]}, but that name belongs to another metric or "
                "to evaluation. Rename it.",
                setting="recipe",
            )

    def with_logged_numbers(self, row: MetricsRow) -> Row:
        """Returns the values that `report` would send for a row, and reports nothing."""
        return _with_logged(row, self._step_log.take())[0]

    def collect_from_peers(self, attempt: Attempt, *, syncs_outputs: bool) -> list[StepMetrics]:
        """Gives every rank the unconfirmed rows and the output files of all ranks. Returns the rows in order.

        Every rank calls this at the start of an attempt. One that only saves leaves the files out, so that an
        error in copying them cannot cost the weights.
        """
        if syncs_outputs:
            self._outputs.upload()
        reports = attempt.group.gather([metrics.model_dump_json() for metrics in self.unconfirmed])
        if syncs_outputs:
            self._outputs.download()
        self._step_log.take()  # These values are from a step that was left unfinished.
        # Where the ranks logged different values, those of the lowest rank count.
        rows = (StepMetrics.model_validate_json(each) for own in reversed(reports) for each in own)
        known = {each.row.order: each for each in rows}
        self.unconfirmed = deque(known[order] for order in sorted(known))
        return list(self.unconfirmed)


def _hash_whole(tensor: Any) -> str:
    """Gathers a tensor that is only sharded, so that its hash does not depend on the number of ranks."""
    is_sharded = is_dtensor(tensor) and tensor.device_mesh.mesh_dim_names == ("data",)
    return hash_tensor(tensor.detach().full_tensor() if is_sharded else tensor)


def _with_logged(row: MetricsRow, logged: dict[str, Logged]) -> tuple[Row, dict[str, Media], list[str]]:
    """Returns the row's values with the logged numbers, the logged media, and the names that were taken."""
    values, media, refused = row.values, {}, []
    for name, value in logged.items():
        if isinstance(row, EvaluationRow) and not name.startswith("eval/"):
            name = f"eval/{name}"
        if isinstance(value, Media):
            media[name] = value
        elif name in row.values or (isinstance(row, StepRow) and name.startswith("eval/")):
            refused.append(name)
        else:
            values = values | {name: value if math.isfinite(value) else None}
    return values, media, refused

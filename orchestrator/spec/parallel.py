"""How the model is split over ranks, and the other settings that this rules out."""

from collections.abc import Mapping
from typing import Any

from orchestrator.spec.batching import AdaptiveBatching
from orchestrator.spec.scalars import Count, Flag
from orchestrator.spec.section import Section


class Parallel(Section):
    """How a model that is too large for one rank is split."""

    shard: Flag = False
    tensor: Count = 1
    pipeline: Count = 1

    @property
    def splits_model(self) -> bool:
        return self.shard or self.ranks_per_copy > 1

    @property
    def ranks_per_copy(self) -> int:
        """The number of ranks that work on one micro-batch together, and so hold one copy of the model."""
        return self.tensor * self.pipeline


def check_parallel(parallel: Parallel, job: Mapping[str, Any]) -> None:
    """Raises ValueError if `parallel` conflicts with `job`, the other settings that passed validation."""
    copy, ranks, per_node = parallel.ranks_per_copy, job.get("ranks"), job.get("ranks_per_node")
    if copy > 1 and job.get("exact") is True:
        raise ValueError(
            "a tensor group or a pipeline cannot keep its bits across a resize, as exact: true asks. "
            "Use auto."
        )
    if ranks and (ranks.min % copy or ranks.max % copy):
        given = ranks.min if ranks.min % copy else ranks.max
        raise ValueError(
            f"tensor times pipeline is {copy}, and must divide ranks, which is {given}. "
            f"Set ranks to {-(-given // copy) * copy}."
        )
    if per_node and per_node % parallel.tensor:
        raise ValueError(
            f"a tensor group stays on one node, so tensor must divide ranks_per_node, {per_node}."
        )
    if parallel.pipeline > 1 and (resources := job.get("resources")) and 0 < resources.gpus < 1:
        raise ValueError(
            "stages on GPUs talk over NCCL, which needs a whole GPU for each. Set resources.gpus to 1."
        )
    if copy > 1:
        refuse_exact_only_settings(job)


def refuse_exact_only_settings(job: Mapping[str, Any]) -> None:
    """Raises ValueError for settings that work only in the exact layouts.

    The other layouts use torch's own accumulation, which adds each micro-batch's gradient to the previous
    ones. So they never have one micro-batch's gradient alone.
    """
    if isinstance(job.get("batching"), AdaptiveBatching):
        raise ValueError(
            "adaptive batching needs each micro-batch's own gradient, which this layout never has. "
            "Use micro-batch batching."
        )
    if (guard := job.get("guard")) and guard.audit:
        raise ValueError(
            "guard.audit compares each micro-batch's own gradient, which this layout never has. Remove it."
        )
    if job.get("precision") == "fp16":
        raise ValueError(
            "this layout weights the loss before backward, which fp16 has no range for. Use bf16."
        )
    if job.get("compile"):
        raise ValueError("compile works only with exact on, and with no tensor groups or stages. Remove one.")

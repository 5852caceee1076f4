"""Notes, for each micro-batch, which inputs and which modules' outputs are not finite."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from orchestrator.checkpoint.tensors import local
from orchestrator.comm.group import Group
from orchestrator.data.nested import tensors_in
from orchestrator.model.runner import ModelRunner
from orchestrator.trainer.replay.causes import FINITE, Sighting, Trace


class Tracer(contextlib.ExitStack):
    """Hooks every module while it is entered.

    It leaves a pipeline alone, because there the blocks of other stages give NaN on purpose.
    """

    def __init__(self, runner: ModelRunner, group: Group) -> None:
        super().__init__()
        self._runner, self._group = runner, group
        self._is_possible = runner.job.parallel.pipeline == 1
        self._traces: dict[int, Trace] = {}
        self._trace: Trace | None = None  # It is None in a backward pass, which may run a module again.

    def __enter__(self) -> Self:
        if self._runner.job.compile:  # Compiled code calls no hook that was added after its compilation.
            self.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in self._runner.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                self.enter_context(module.register_forward_hook(partial(self._after_module, name)))
        return self

    def around(self, run: Callable[..., Any], *, batch_at: int) -> Callable[..., Any]:
        """Returns `run` with tracing. Its argument number `batch_at` is the batch."""

        def traced(*arguments: Any) -> Any:
            trace = self._trace = _inputs(arguments[batch_at])
            try:
                return run(*arguments)
            finally:
                self._trace, self._traces[self._runner.adapter.micro_batch.number] = None, trace

        return traced if self._is_possible else run

    def gather(self) -> dict[int, Trace]:
        """Returns the traces of all ranks, by place in the step. Of ranks that share a pass, one counts."""
        pairs = (pair for own in self._group.gather(list(self._traces.items())) for pair in own)
        in_order = sorted(pairs, key=lambda pair: (pair[0], len(pair[1])))
        # A micro-batch keeps its number if an earlier one was left out whole, so the numbers may have gaps.
        fullest = dict(in_order).values()
        return {place: [Sighting(*each) for each in trace] for place, trace in enumerate(fullest)}

    def _after_module(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if self._trace is None or next(tensors_in(output), None) is None:
            return
        if value := _worst_value(output):
            own = (key for key, each in module.named_parameters(name, recurse=False) if _worst_value(each))
            self._trace.append(Sighting("module", name, value, type(module).__name__, next(own, "")))
        elif self._trace and self._trace[-1] != FINITE:
            self._trace.append(FINITE)


def _inputs(batch: Any) -> Trace:
    fields = batch.items() if isinstance(batch, Mapping) else [(None, batch)]
    names = (("the batch" if key is None else f"batch[{key!r}]", _worst_value(each)) for key, each in fields)
    return [Sighting("input", name, value) for name, value in names if value]


def _worst_value(value: Any) -> str:
    """Returns "nan", "inf" or "-inf" for the first of those that the value's tensors hold, or else ""."""
    tensors = [local(tensor) for tensor in tensors_in(value) if tensor.is_floating_point()]
    for name, test in (("nan", torch.isnan), ("inf", torch.isposinf), ("-inf", torch.isneginf)):
        for tensor in tensors:
            with contextlib.suppress(RuntimeError, NotImplementedError):  # Some have no values to look at.
                if test(tensor).any():
                    return name
    return ""

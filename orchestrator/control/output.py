"""Collects what the workers print, and takes the job's secrets out of it."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from orchestrator.backends import Backend
from orchestrator.control.secrets import SecretRedactor
from orchestrator.control.worker import Worker
from orchestrator.protocol.messages import Failed, Media, OutputLines, StepMetrics
from orchestrator.protocol.spool import drain_spool

Output = Callable[[int, str], None]  # Takes a rank, and one line that the rank printed.


class OutputCollector:
    def __init__(self, backend: Backend, secrets: Mapping[str, str], output: Output) -> None:
        self._backend = backend
        self._redact = SecretRedactor(secrets)
        self._output = output

    def write(self, worker: Worker, text: str) -> None:
        self._output(worker.rank, self._redact(text))

    def collect(self, worker: Worker, *batches: OutputLines) -> None:
        for batch in batches:
            worker.spool_offset = batch.offset
            for text in batch.lines:
                self.write(worker, text)

    def collect_rest(self, worker: Worker, *, is_killed: bool) -> None:
        """Reads what is left in the spool of a worker that is gone, since a crash leaves its end unsent.

        A spool on another machine is fetched only if the worker has to be killed.
        """
        if not (hello := worker.hello):
            return
        read_rest = partial(drain_spool, Path(hello.spool), worker.spool_offset)
        if hello.process.is_local:
            self.collect(worker, *read_rest())
        elif is_killed:
            self._backend.run_on(hello.node, read_rest, lambda rest: self.collect(worker, *rest))

    def redact(self, failed: Failed) -> Failed:
        texts = {"summary": self._redact(failed.summary), "traceback": self._redact(failed.traceback)}
        return failed.model_copy(update=texts)

    def redact_logged_texts(self, metrics: StepMetrics) -> StepMetrics:
        texts = {
            name: Media(kind="text", data=self._redact(media.data.decode()).encode())
            for name, media in metrics.media.items()
            if media.kind == "text"
        }
        skips = tuple(skip.model_copy(update={"detail": self._redact(skip.detail)}) for skip in metrics.skips)
        return metrics.model_copy(update={"media": metrics.media | texts, "skips": skips})

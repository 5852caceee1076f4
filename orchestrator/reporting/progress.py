"""Shows a run while it trains: a bar on a terminal, and plain lines at a calm rate anywhere else."""

import contextlib
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from orchestrator.reporting.status_view import describe_ending, describe_numbers, describe_step
from orchestrator.reporting.terminal import printable, tell
from orchestrator.runs.records import Event, LogLine, Status

_LINE_EVERY_S = 5.0
_BAR_EVERY_S = 0.05


class ProgressView:
    """A journal's watcher. With `quiet` it shows warnings alone.

    A rank that `shares_terminal` prints for itself, and may open a debugger, so it gets no bar in its way.
    """

    def __init__(self, *, quiet: bool = False, shares_terminal: bool = False) -> None:
        self._quiet = quiet
        self._shares_terminal = shares_terminal
        self._status: Status | None = None
        self._shown_at = 0.0
        self._bar: Progress | None = None
        console = Console(file=sys.stderr)
        if console.is_interactive and not quiet and not shares_terminal:
            numbers = TextColumn("{task.fields[numbers]}", markup=False)
            columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(24), numbers
            self._bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True)
            self._task = self._bar.add_task("starting", total=None, numbers="")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None
        # The caller has no status to show, since it gets the interruption.
        if isinstance(error, KeyboardInterrupt) and self._status and self._status.state == "stopped":
            self.say(describe_ending(self._status))

    def say(self, text: str) -> None:
        if not self._quiet:
            self._print(text, "")

    def warn(self, text: str) -> None:
        self._print(f"warning: {text}", "yellow")

    def on_event(self, event: Event) -> None:
        if event.level == "warning":
            self.warn(event.text)
        elif event.level == "notice":
            self.say(event.text)

    def on_output(self, line: LogLine) -> None:
        if not self._shares_terminal:
            self.say(f"[rank {line.rank}] {line.text}")

    def on_status(self, status: Status) -> None:
        before, self._status, now = self._status, status, time.monotonic()
        if before and status.evaluation and status.evaluation is not before.evaluation:
            self.say(f"step {status.evaluation['step']}  {describe_numbers(status.evaluation)}")
        has_stepped = before is not None and status.step > before.step and status.state == before.state
        if self._bar and (not has_stepped or now > self._shown_at + _BAR_EVERY_S):
            self._shown_at = now
            self._bar.update(
                self._task,
                description=status.state,
                total=status.steps,
                completed=status.step,
                numbers=describe_step(status),
            )
        elif not self._bar and has_stepped and now > self._shown_at + _LINE_EVERY_S:
            self._shown_at = now
            self.say(describe_step(status))

    def _print(self, text: str, style: str) -> None:
        if self._bar is None:
            tell(text)
            return
        with contextlib.suppress(OSError):
            self._bar.console.print(Text(printable(text), style), soft_wrap=True)

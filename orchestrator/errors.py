"""The exceptions that end a verb early. Each has a message that is fit to print without a traceback."""


class InputError(Exception):
    """Something the user gave cannot work. The message has the place, the value and the remedy.

    Code that knows which setting is at fault, but not where it was written, passes the dotted
    `setting`, and whoever holds the job file adds the file and line.
    """

    def __init__(self, message: str, *, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class RunError(Exception):
    """The input was valid, but the work failed."""


class OutsideError(RunError):
    """The cause lies outside the job's settings, such as a missing file or a store that takes no writes."""


class RanksLost(RunError):
    """The run failed with no error from its ranks, as when they keep dying."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. Raised once the run has saved, or at once on a second signal."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


class WrongResult(Exception):
    """An audit has outvoted this rank. The message says what it got wrong. It never reaches a caller."""


class ReplicasDiffer(RunError):
    """Ranks that should hold the same weights do not, so the state of none of them may be saved."""

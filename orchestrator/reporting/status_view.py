"""A run's status, metrics and checkpoints as plain text."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.runs.records import Row, Status


def describe_step(status: Status) -> str:
    numbers: Row = {} if status.lr is None else {"loss": status.loss, "lr": status.lr}
    return f"step {_progress(status)}  {describe_numbers(numbers)}".rstrip()


def describe_numbers(row: Row) -> str:
    return "  ".join(f"{name} {_number(value)}" for name, value in row.items() if name != "step")


def describe_ending(status: Status, way_there: str = "") -> str:
    """The result, where it is, and what to type next. `way_there` is the option that names its cluster."""
    place = shlex.quote(status.path if way_there else short_path(status.path))
    if status.is_live:
        return f"{status.name} is on the cluster. To watch it: orchestrator logs -f {place} {way_there}"
    head = f"{status.name} {status.state}" + (f" at step {_progress(status)}" if status.steps else "")
    lines = [f"{head}: {status.reason}." if status.reason else f"{head}."]
    if status.evaluation.get("step") == status.step:
        lines.append(describe_numbers(status.evaluation))
    if status.state == "succeeded" and status.checkpoint:
        lines.append(f"To get the weights: orchestrator export {place} model")
    elif status.state == "stopped" and not status.attempt:
        lines.append("It had not begun to train. To start it, repeat the command.")
    elif status.state == "stopped":
        there = f" --submit {way_there}" if way_there else ""
        lines.append(f"To continue, repeat the command, or: orchestrator resume {place}{there}")
    return "\n".join(lines)


def describe_status(status: Status) -> Iterator[str]:
    evaluation = status.evaluation
    facts = [
        ("run", f"{status.name} ({short_path(status.path)})"),
        ("state", f"{status.state}: {status.reason}" if status.reason else status.state),
        ("progress", describe_step(status)),
        ("evaluation", evaluation and f"step {evaluation['step']}  {describe_numbers(evaluation)}"),
        ("checkpoint", f"step {status.checkpoint}" if status.checkpoint else "none"),
        ("restarts", status.restarts),
        *((f"rank {rank.rank}", f"pid {rank.pid} on {rank.node}") for rank in status.ranks),
        *(("bits may differ", caveat) for caveat in status.caveats),
    ]
    return tabulate([(name, str(value)) for name, value in facts if value])


def describe_runs(runs: Iterable[Status]) -> Iterator[str]:
    rows = ((s.name, s.state, _progress(s), _number(s.loss), str(len(s.ranks) or "-")) for s in runs)
    return tabulate([("name", "state", "step", "loss", "ranks"), *rows])


def describe_metrics(rows: Sequence[Row]) -> Iterator[str]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return tabulate([names, *([_number(row.get(name)) for name in names] for row in rows)])


def tabulate(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Nothing is cut or wrapped, so that the lines suit `grep` as well as the eye."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join([*map(str.ljust, row[:-1], widths), *row[-1:]]).rstrip() for row in rows)


def short_path(path: str) -> str:
    here = Path.cwd()
    short = str(Path(path).relative_to(here)) if Path(path).is_relative_to(here) else path
    return f"./{short}" if short.startswith("-") else short


def _progress(status: Status) -> str:
    return f"{status.step}/{status.steps}" if status.steps else str(status.step)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

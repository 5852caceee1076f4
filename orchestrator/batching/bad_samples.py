"""Takes bad samples out of a step, and counts them against `guard.bad_samples`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from orchestrator.batching.batcher import BadSample, StepBatch
from orchestrator.errors import RunError

Place = tuple[int, int]
"""A micro-batch's number, and a place in it. An index would not do, since a step may draw it twice."""

_MOST_NAMED = 10


def without(step_batch: StepBatch, bad: Mapping[Place, BadSample]) -> StepBatch:
    """Drops the samples, and any micro-batch that they leave empty. The other micro-batches stay the same."""
    micro_batches = list(step_batch.micro_batches)
    for number in {number for number, _ in bad}:
        micro_batches[number] = tuple(
            sample for place, sample in enumerate(micro_batches[number]) if (number, place) not in bad
        )
    left_out = (*step_batch.left_out, *(bad[place] for place in sorted(bad)))
    return replace(step_batch, micro_batches=tuple(filter(None, micro_batches)), left_out=left_out)


def counted(step_batch: StepBatch, limit: int) -> StepBatch:
    """Adds the step's bad samples to the position after it. Raises if the run then has more than `limit`."""
    if not step_batch.left_out:
        return step_batch
    left_out, earlier = _distinct(step_batch.left_out), step_batch.after.bad_samples
    names = tuple(dict.fromkeys((*earlier, *(each.name for each in left_out))))
    if len(names) > limit:
        raise too_many(left_out, limit, earlier)
    after = step_batch.after.model_copy(update={"bad_samples": names})
    return replace(step_batch, left_out=left_out, after=after)


def too_many(latest: Sequence[BadSample], limit: int, earlier: Sequence[str] = ()) -> RunError:
    latest_names = {each.name for each in latest}
    others = [name for name in earlier if name not in latest_names]
    count = len(latest_names) + len(others)
    lines = [f"At least {count:,} samples cannot be loaded, and guard.bad_samples allows {limit:,}."]
    lines += [f"  sample {each.name}: {each.error}" for each in latest[:_MOST_NAMED]]
    if len(latest) > _MOST_NAMED:
        lines.append(f"  and {len(latest) - _MOST_NAMED:,} more")
    if others:
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        lines.append(f"Earlier steps left out these samples: {'; '.join(others[:_MOST_NAMED])}{more}.")
    lines.append(
        f"To leave them out, resume with a higher limit, such as --set guard.bad_samples={2 * count}."
    )
    return RunError("\n".join(lines))


def _distinct(samples: Iterable[BadSample]) -> tuple[BadSample, ...]:
    by_name: dict[str, BadSample] = {}
    for sample in samples:
        by_name.setdefault(sample.name, sample)
    return tuple(by_name.values())

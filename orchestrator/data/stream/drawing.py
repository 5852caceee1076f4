"""Draws a step's samples from the lanes, on all ranks together.

How many samples a lane has left is known only to the rank that reads it. So each rank reads the lanes behind
its own places in the step, and all ranks then exchange the lanes' new cursors. If a lane has run out, another
round fills its places from the other lanes. No sample passes between ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

from orchestrator.batching import BadSample
from orchestrator.batching.mixture import places_by_lane, places_by_source, quotas
from orchestrator.batching.stream_position import LANE_START, SourcePosition, StreamPosition
from orchestrator.data.monitor import RankMonitor
from orchestrator.data.stream.interface import Read, Reader, Request, Source
from orchestrator.data.stream.samples import count_tokens
from orchestrator.errors import InputError, RunError


class Take:
    """Consecutive samples of one lane. Any rank can read them, and does so when it first needs one."""

    def __init__(self, reader: Reader, request: Request) -> None:
        self._reader, self.request = reader, request
        self.answer: Read | None = None

    def read(self) -> Read:
        self.answer = self.answer or self._reader.read([self.request])[0]
        return self.answer


class DrawnSample(NamedTuple):
    """Stands for a sample in a micro-batch, as an index does for a dataset with a length."""

    take: Take
    number: int

    def load(self) -> Any:
        samples = self.take.read().samples
        if self.number >= len(samples):
            raise RunError(
                "The data ran out earlier on this rank than on another. It must give the same samples on "
                "every rank, and must not divide itself among them."
            )
        return samples[self.number]

    def __str__(self) -> str:
        origins = self.take.read().origins
        return str(origins[self.number]) if self.number < len(origins) else "?"


class Draw(NamedTuple):
    samples: list[DrawnSample]  # They are fewer than were asked for only at the end of an epoch.
    after: StreamPosition
    left_out: tuple[BadSample, ...]


class _Taken(NamedTuple):
    """What all ranks learn of a take."""

    samples: int
    cursor: str
    tokens: int
    left_out: list[list[str]]  # The name and the error of each bad record.


class Drawer:
    """`gather` returns every rank's JSON value. Any rank count gives the same draws."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        reader: Reader,
        seed: int,
        gather: Callable[[Any], list[Any]],
        monitor: RankMonitor,
    ) -> None:
        self._sources, self._reader, self._seed = sources, reader, seed
        self._gather, self._monitor = gather, monitor
        self._is_mixture = any(source.weight is not None for source in sources.values())

    def adapt(self, saved: StreamPosition | None) -> StreamPosition:
        """Returns the position for the sources and weights as they are now, which a resume may change."""
        saved = saved or StreamPosition()
        positions = dict(saved.sources)
        for name, source in self._sources.items():
            if name in positions and positions[name].identity == source.identity:
                continue
            departed = {at.identity: old for old, at in positions.items() if old not in self._sources}
            if source.identity in departed:  # The source was renamed.
                positions[name] = positions.pop(departed[source.identity]).model_copy(update={"weight": 0.0})
                continue
            if saved.steps:
                self._monitor.warn(
                    f"From this step on, the run reads new data from its start: {source.label}."
                )
            cursors = (LANE_START,) * len(source.lane_weights(0))
            positions[name] = SourcePosition(identity=source.identity, cursors=cursors)
        weights = dict.fromkeys(positions, 0.0)
        weights |= {name: 1.0 if each.weight is None else each.weight for name, each in self._sources.items()}
        if any(positions[name].weight != weight for name, weight in weights.items()):
            positions = {
                name: positions[name].model_copy(update={"weight": weights[name], "drawn": 0})
                for name in sorted(positions)
            }
        return saved.model_copy(update={"sources": positions, "is_mixture": self._is_mixture})

    def draw(self, position: StreamPosition, size: int, own_places: Container[int]) -> Draw:
        """Draws a step of `size` samples. Each place must be among the `own_places` of some rank."""
        positions, tokens = dict(position.sources), position.tokens
        drawn: dict[int, DrawnSample] = {}
        left_out: dict[str, list[BadSample]] = defaultdict(list)
        unfilled = places_by_source(quotas(positions, size), f"sources {self._seed} {position.steps}")
        while takes := self._next_round(unfilled, positions, size, position.steps, left_out):
            unfilled, moves = {}, defaultdict(list)
            for (take, places), (count, cursor, taken_tokens, bad) in zip(
                takes, self._exchange(takes, own_places), strict=True
            ):
                name, lane = take.request.source, take.request.lane
                drawn.update((place, DrawnSample(take, n)) for n, place in enumerate(places[:count]))
                if count < len(places):
                    unfilled.setdefault(name, []).extend(places[count:])
                moves[name].append((lane, count, cursor if count == len(places) else None))
                tokens += taken_tokens
                left_out[name] += starmap(BadSample, bad)
            positions |= {name: positions[name].after(each) for name, each in moves.items()}
        after = position.model_copy(
            update={"sources": positions, "steps": position.steps + 1, "tokens": tokens}
        )
        return Draw([drawn[place] for place in sorted(drawn)], after, tuple(chain(*left_out.values())))

    def _next_round(
        self,
        unfilled: Mapping[str, list[int]],
        positions: dict[str, SourcePosition],
        size: int,
        step: int,
        left_out: Mapping[str, Sequence[BadSample]],
    ) -> list[tuple[Take, list[int]]]:
        """Deals the unfilled places to the lanes that have not run out. A mixture's sources start again."""
        takes = []
        for name, places in unfilled.items():
            source, at = self._sources[name], positions[name]
            if all(cursor is None for cursor in at.cursors):
                if not at.offset:
                    raise empty_error(source.label, left_out.get(name, ()))
                if not self._is_mixture:
                    continue
                at = positions[name] = at.next_epoch()
            left = [lane for lane, cursor in enumerate(at.cursors) if cursor is not None]
            for lane, own in places_by_lane(places, size, source.lane_weights(at.epoch), left, step).items():
                request = Request(name, at.epoch, lane, at.cursors[lane] or LANE_START, len(own))
                takes.append((Take(self._reader, request), own))
        return takes

    def _exchange(self, takes: list[tuple[Take, list[int]]], own_places: Container[int]) -> list[_Taken]:
        own = {n: take for n, (take, places) in enumerate(takes) if any(p in own_places for p in places)}
        answers = self._reader.read([take.request for take in own.values()])
        for take, answer in zip(own.values(), answers, strict=True):
            take.answer = answer
        report = [(number, read.check, _taken(read)) for number, read in zip(own, answers, strict=True)]
        results: dict[int, tuple[str, _Taken]] = {}
        for reported in self._gather(report):
            for number, check, values in reported:
                first_check, first = results.setdefault(number, (check, taken := _Taken(*values)))
                if first.left_out != taken.left_out:
                    _refuse_other_bad_records(first, taken)
                if first_check != check:
                    label = self._sources[takes[number][0].request.source].label
                    self._monitor.caveat(
                        f"{label} gives other samples on one rank than on another, so some are repeated or "
                        "left out. It must have a fixed order, and must not divide itself among the ranks"
                    )
        return [results[number][1] for number in range(len(takes))]


def _taken(read: Read) -> _Taken:
    left_out = [[each.name, each.error] for each in read.left_out]
    return _Taken(len(read.samples), read.cursor, sum(map(count_tokens, read.samples)), left_out)


def _refuse_other_bad_records(one: _Taken, other: _Taken) -> None:
    """The errors' texts may differ, as when they name a folder of the node."""
    names = [{name for name, _ in taken.left_out} for taken in (one, other)]
    for name, error in (*one.left_out, *other.left_out):
        if name in names[0] ^ names[1]:
            raise RunError(
                f"{name} fails on one rank and not on another, so guard.bad_samples does not apply: {error}\n"
                "Give every node the same files and packages, and resume."
            )


def empty_error(label: str, left_out: Sequence[BadSample] = ()) -> InputError:
    if left_out:
        return InputError(
            f"There is no sample in {label}, once its bad records are left out. The first is "
            f"{left_out[0].name}: {left_out[0].error}",
            setting="recipe",
        )
    return InputError(
        f"There is no sample in {label}. Check its files and filters, and that it has enough tokens for any "
        "pack(). An iterator must be made anew each time that dataset() is called.",
        setting="recipe",
    )

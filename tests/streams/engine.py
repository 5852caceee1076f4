"""Runs the stream engine on simulated ranks, with real files and no model."""

import contextlib
import gzip
import json
import random
import threading
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.batching import MicroBatchSpec, Position
from orchestrator.batching.shares import micro_batches_of
from orchestrator.data.interface import Share
from orchestrator.data.loader import Loader
from orchestrator.model.builder import BuiltRecipe
from orchestrator.planning import Pins
from orchestrator.recipe import Context, Recipe
from orchestrator.spec import Job

BATCHING = {"kind": "micro-batch", "size": 16, "micro_size": 4}
ALONE = Share(range, lambda value: [value])


def write(path, records, group=7):
    """Writes records in the format that the path's ending names. `group` is the rows of a row group."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.Table.from_pylist(records) if records else pa.table({"id": pa.array([], pa.int64())})
        pq.write_table(table, path, row_group_size=group, compression="none")
    else:
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def write_numbered(folder, sizes, ending="jsonl", padding=0):
    """Writes a file for each size, whose records have the ids 0, 1, 2 and so on. Returns their glob."""
    first = 0
    for number, size in enumerate(sizes):
        records = [{"id": n, "padding": f"{n:0{padding}}"} for n in range(first, first + size)]
        write(folder / f"{number:04}.{ending}", records)
        first += size
    return str(folder / f"*.{ending}")


def noisy(record):
    return {
        "id": record["id"],
        "input_ids": [record["id"] * 100 + random.randrange(100)] * (record["id"] % 9),
    }


def own_micro_batches(rank, ranks, count, *, round_robin):
    return range(rank, count, ranks) if round_robin else micro_batches_of(rank, ranks, count)


class _Listing(Recipe):
    def __init__(self, make):
        self.make = make
        self.context = Context(rank=0, world_size=1, device=SimpleNamespace(type="cpu"), step=0)

    def model(self):
        raise NotImplementedError

    def dataset(self, split):
        return self.make()

    def collate(self, samples):
        return samples


class _Client:
    def __init__(self, said):
        self.send = said.append

    def doing(self, activity):
        return contextlib.nullcontext()

    def check(self):
        pass


class Engine:
    """`make` returns the dataset. Each call of `steps` is a launch, which goes on from the last one."""

    def __init__(self, make, **settings):
        self.make, self.settings = make, {"name": "a", "recipe": "a:A", "steps": 1, **settings}
        self.messages = []
        self.pins = None
        with self.loader() as loader:
            self.position = loader.batcher("train").start()

    @contextlib.contextmanager
    def loader(self, workers=0):
        settings = self.settings | {"data": self.settings.get("data", {}) | {"workers": workers}}
        recipe = _Listing(self.make)
        built = BuiltRecipe(Job.model_validate(settings), recipe, None, {"train": self.make()})
        with contextlib.closing(Loader(built, splits=1)) as loader:
            loader.report_to(_Client(self.messages))
            if self.pins is None:
                self.pins = Pins(splits=1, horizon=1, sources=loader.describe("train").streams.sources)
            loader.pin(self.pins)
            yield loader

    def steps(self, count=None, *, epochs=None, ranks=1, workers=0, round_robin=False):
        """Returns the steps, each with its `epoch`, `micro_batches`, `samples` and position `after`."""
        posted, barrier, turn = [None] * ranks, threading.Barrier(ranks), threading.Lock()

        def gather(rank, value):
            posted[rank] = json.dumps(value)
            turn.release()
            try:
                barrier.wait()
                values = list(map(json.loads, posted))
                barrier.wait()
                return values
            finally:
                turn.acquire()

        own = partial(own_micro_batches, round_robin=round_robin)

        def train(rank):
            position, done = self.position, []
            # The ranks take turns, since they share this process's random generators.
            with turn, self.loader(workers) as loader:
                share = Share(partial(own, rank, ranks), lambda value: gather(rank, value))
                steps = loader.steps(loader.batcher("train"), share)
                try:
                    while len(done) != count and position.epoch != epochs:
                        step = steps.next_batch(position)
                        batches = {
                            n: load(loader, step, n) for n in own(rank, ranks, len(step.micro_batches))
                        }
                        done.append((step, batches))
                        position = step.after
                except Exception:
                    barrier.abort()
                    raise
            return done

        with ThreadPoolExecutor(ranks) as pool:
            futures = [pool.submit(train, rank) for rank in range(ranks)]
        futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        steps = []
        for parts in zip(*(future.result() for future in futures), strict=True):
            step = parts[0][0]
            assert all((each.after, each.left_out) == (step.after, step.left_out) for each, _ in parts)
            by_number = ChainMap(*(own_batches for _, own_batches in parts))
            batches = [by_number[number] for number in range(len(step.micro_batches))]
            samples = [sample for batch in batches for sample in (batch if type(batch) is list else [batch])]
            steps.append(SimpleNamespace(**vars(step) | {"micro_batches": batches, "samples": samples}))
            self.position = Position.model_validate_json(step.after.model_dump_json())
        return steps

    def said(self):
        return "\n".join(map(str, self.messages))


def load(loader, step, number):
    return loader.load(MicroBatchSpec("train", step.epoch, 0, number, step.micro_batches[number]), list)


def ids(steps):
    return [sample["id"] for step in steps for sample in step.samples]

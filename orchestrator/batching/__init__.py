"""Which samples make up each step, and how they are cut into micro-batches.

A step follows from the job, the seed and a saved `Position`. The number of ranks is never an input.
"""

from orchestrator.batching.batcher import BadSample, Batcher, StepBatch
from orchestrator.batching.kinds import make_batcher, micro_batch_setting, most_ranks
from orchestrator.batching.micro_batch import MicroBatchSpec
from orchestrator.batching.noise import GradientNorms
from orchestrator.batching.position import Position

__all__ = [
    "BadSample",
    "Batcher",
    "GradientNorms",
    "MicroBatchSpec",
    "Position",
    "StepBatch",
    "make_batcher",
    "micro_batch_setting",
    "most_ranks",
]

"""Which samples make up each step, and how they are cut into micro-batches.

A step follows from the job, the seed and a saved `Position`. The number of ranks is never an input.
"""

from orchestrator.batching.batcher import Batcher, Draw
from orchestrator.batching.kinds import make_batcher, micro_batch_setting, most_ranks
from orchestrator.batching.noise import GradientNorms
from orchestrator.batching.position import Position

__all__ = [
    "Batcher",
    "Draw",
    "GradientNorms",
    "Position",
    "make_batcher",
    "micro_batch_setting",
    "most_ranks",
]

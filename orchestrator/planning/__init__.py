"""Resolves a job before launch. `plan` shows the very object that `run` executes."""

from orchestrator.planning.inventory import Inventory, Pins
from orchestrator.planning.memory import Memory, spell_bytes
from orchestrator.planning.plan import Plan, RankPlan, describe_layout
from orchestrator.planning.resolving import make_plan

__all__ = ["Inventory", "Memory", "Pins", "Plan", "RankPlan", "describe_layout", "make_plan", "spell_bytes"]

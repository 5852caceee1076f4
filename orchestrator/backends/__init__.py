"""What a worker is: a Ray task, a Ray actor or a thread. Importing this package does not import Ray."""

from orchestrator.backends.interface import Backend, Room

__all__ = ["Backend", "Room"]

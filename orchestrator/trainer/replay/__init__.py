"""Takes a run's steps again on one rank, and explains the last one. Start reading at `steps.py`."""

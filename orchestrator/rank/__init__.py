"""What runs in a worker. `messages`, `link`, `output`, `faults` and `worker` load without torch."""

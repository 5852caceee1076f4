name: work
recipe: work.py:Work
steps: 10_000_000
ranks: 2
batching: {size: 512}
checkpoint: {every: 50}
recovery: {max_restarts: 1000}

# A small CNN on scikit-learn's handwritten digits. It needs the digits extra, and `make demo` runs it.
name: digits
recipe: recipe.py:Digits
params: {width: 32}
steps: 600
ranks: 2
batching: {kind: micro-batch, size: 64, micro_size: 16}
optimizer: {kind: adamw, weight_decay: 0.01, clip_norm: 1.0}
schedule: {kind: cosine, initial_lr: 3e-3, min_lr: 1e-5, warmup_steps: 20}
checkpoint: {every: 100}
evaluate: {every: 100}

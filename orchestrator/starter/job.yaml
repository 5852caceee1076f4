# Train it with `orchestrator run job.yaml`. Ctrl-C saves, and the same command continues.
# `orchestrator plan job.yaml` shows what would run. Paths start from this file's folder.

name: starter
recipe: recipe.py:Spirals
params: {width: 64}                   # the recipe's keyword arguments
steps: 300                            # or epochs

ranks: 2                              # or a range, such as {min: 1, max: 4}
resources: {cpus: 1, gpus: 0}         # for each rank

# A step is 128 samples in 4 micro-batches, which up to 4 ranks can share. Their number changes no result.
batching: {kind: micro-batch, size: 128, micro_size: 32}

optimizer: {kind: adamw, weight_decay: 0.01, clip_norm: 1.0}
schedule: {kind: cosine, initial_lr: 2e-2, min_lr: 1e-4, warmup_steps: 20}

evaluate: {every: 100}
checkpoint: {every: 100, keep: 3}     # every can be a time too, such as 10m

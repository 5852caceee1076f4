# Pre-trains a small GPT. It needs no extra and no download. See docs/examples.md.
name: pretrain
recipe: recipe.py:Pretrain
params:
  tokens: null        # a file of token ids; null makes one from Python's own documentation
  vocabulary: 256
  length: 64          # the tokens in a sample
  width: 128
  layers: 2
  heads: 4
  eval_share: 0.05    # taken from the end of the file
steps: 400
ranks: 2
batching: {kind: micro-batch, size: 16, micro_size: 8}
optimizer: {kind: adamw, betas: [0.9, 0.98], weight_decay: 0.1, clip_norm: 1.0}
schedule: {kind: noam, factor: 0.3, warmup_steps: 100, model_size: 128}  # peaks at 2.7e-3
evaluate: {every: 100}
checkpoint: {every: 100}

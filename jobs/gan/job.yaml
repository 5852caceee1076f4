# A GAN on scikit-learn's handwritten digits. It needs the digits extra.
# `orchestrator report gan report.html` shows its samples.
name: gan
recipe: recipe.py:Gan
steps: 2000
ranks: 2
batching: {kind: micro-batch, size: 128, micro_size: 64, drop_last: true}
schedule: {kind: linear, initial_lr: 4e-3, final_lr: 1e-4}
evaluate: {every: 250}
checkpoint: {best: {metric: frechet, mode: min}}

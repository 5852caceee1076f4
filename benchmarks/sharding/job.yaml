name: sharding
recipe: work.py:Work
steps: 1
init_from: hf://HuggingFaceTB/SmolLM2-135M-Instruct
batching: {kind: fixed, shuffle: false}
optimizer: {kind: adamw, lr: 1e-5, clip_norm: 1.0}

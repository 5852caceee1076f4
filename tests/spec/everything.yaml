name: digits
recipe: recipe.py:Digits
params: {width: 64}
seed: 7
steps: 300
backend: threads
ranks: {min: 2, max: 4}
ranks_per_node: 2
priority: -3
resources: {cpus: 2, gpus: 1, threads: 1, memory: 4GiB, accelerator: A100, custom: {fast_disk: 1}}
batching: {kind: micro-batch, size: 64, micro_size: 8, shuffle: false, drop_last: true}
data: {workers: 2}
optimizer: {kind: adamw, weight_decay: 0.01, clip_norm: 1.0}
schedule: {kind: cosine, initial_lr: 1e-3, min_lr: 1e-5, warmup_steps: 20}
precision: bf16
compile: true
guard: {bad_samples: 20, non_finite: skip, spike: 10, audit: 0.01}
skip_steps: [7, 20-30]
exact: true
init_from:
  source: hf://distilbert/distilgpt2
  rules:
    - {match: "*.attn.bias", omit: true}
    - {match: "*.wpe.weight", axis: 0, range: [0, 128]}
    - {match: "*.wte.weight", axis: 0, indices: [3, 1, 2]}
    - {match: "transformer.*", rename: "body.*"}
parallel: {shard: false, tensor: 1, pipeline: 1}
checkpoint: {every: 2 epochs, keep: 2, keep_steps: [100], best: {metric: top1, mode: max}}
evaluate: {every: 100, patience: 3}
recovery: {max_restarts: 5, heartbeat_timeout: 20s, stall_timeout: 1h30m}
step_marker: top-level-while-loop
profile: {start: 10, ranks: [0, 1]}
loggers: [tensorboard, {kind: wandb, mode: offline}]
env: {TOKENIZERS_PARALLELISM: false}
secrets: [HF_TOKEN]
runtime: {pip: [einops], include: [vocabulary.txt]}
slurm: {partition: gpu, account: lab, time: 1-12:00:00, nodes: 2-4, options: --qos=high, setup: [module load cuda]}
sweep:
  metric: top1
  mode: max
  trials: 16
  search: tpe
  space: {schedule.initial_lr: {log: [1e-4, 1e-1]}, params.width: [32, 64]}
  halving: {min_steps: 20, factor: 2}
  parallel: 4
storage: s3://bucket/prefix

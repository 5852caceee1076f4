# A script that was written for torchrun. This does what `torchrun --nproc-per-node 2 train.py` would.
name: script
command: python train.py --steps 300
ranks: 2

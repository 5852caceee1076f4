"""An ordinary DDP script that saves its own checkpoints. It runs the same under torchrun."""

import argparse
import os

import fsspec
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--out", default=os.environ.get("ORCHESTRATOR_RUN_DIR", "."))
arguments = parser.parse_args()
files, checkpoint = fsspec.url_to_fs(f"{arguments.out}/latest.pt")  # A folder or an s3:// URL.

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer, done = torch.optim.Adam(model.parameters(), lr=1e-2), 0
if files.exists(checkpoint):
    with files.open(checkpoint) as file:
        weights, moments, done = torch.load(file)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
wrapped = nn.parallel.DistributedDataParallel(model)

for step in range(done + 1, arguments.steps + 1):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = 6 * torch.rand(64, 1) - 3
    loss = nn.functional.mse_loss(wrapped(inputs), inputs.sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and (step % 100 == 0 or step == arguments.steps):
        print(f"step {step}: loss {loss.item():.5f}")
        with files.open(f"{checkpoint}.draft", "wb") as file:
            torch.save([model.state_dict(), optimizer.state_dict(), step], file)
        files.mv(f"{checkpoint}.draft", checkpoint)

dist.destroy_process_group()

"""A script for torchrun. Rank 0 prints where every rank is, which it can know only from the others."""

import json
import os
import socket

import torch.distributed as dist

dist.init_process_group("gloo")
places = [None] * dist.get_world_size()
names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
dist.all_gather_object(places, [socket.gethostname(), *(int(os.environ[name]) for name in names)])
if dist.get_rank() == 0:
    print("places", json.dumps(places))
dist.destroy_process_group()

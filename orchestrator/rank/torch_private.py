"""Every use of a torch API that is not public. A test fails if one of them moves."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's table itself. Unlike `named_parameters`, it has both names of a tie, and can be edited."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def gloo_group(store: Any, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """It listens at `address`, and torch's global state knows nothing of it, so dropping it closes it."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Only a communicator that does not block can be aborted while it is still connecting."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options.config.blocking = 0
    options._timeout = timeout
    return nccl(dist.PrefixStore("nccl", store), rank, size, options)  # type: ignore[attr-defined]


def forget_meshes() -> None:
    """torch would take an earlier mesh of the same shape for a new one, dead groups and all."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


def release_groups(mesh: Any) -> None:
    """torch's caches keep a mesh for good, which would keep its groups' threads and sockets."""
    getattr(mesh, "_pg_registry", {}).clear()

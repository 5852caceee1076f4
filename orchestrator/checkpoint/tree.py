"""Takes nested state apart into JSON and named tensors, and puts it back. Nothing is pickled."""

import base64
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from orchestrator.checkpoint.tensors import is_split
from orchestrator.errors import InputError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


class Flattener:
    """Collects the tensors of whatever it flattens, uncopied. Tied ones get one key."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[object, str] = {}

    def flatten(self, value: Any, path: str) -> Any:
        """Anything but text, an integer, a boolean or None becomes `{tag: content}`."""
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
                key = self.key(torch.from_numpy(np.array(value)), path)
                return {"array" if isinstance(value, np.ndarray) else "scalar": key}
            case None | bool() | int() | str():
                return value
            case float():
                return {"float": repr(value)}  # JSON has no infinity.
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case torch.Tensor() if value.layout == torch.strided:
                return {"tensor": self.key(value, path)}
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case Counter():
                return {"counter": self.flatten(dict(value), path)}
            case defaultdict(default_factory=type() as factory) if factory in _FACTORIES.values():
                return {"defaultdict": [factory.__name__, self.flatten(dict(value), path)]}
            case Mapping():
                pairs = ((key, self.flatten(item, f"{path}/{key}")) for key, item in value.items())
                return {"dict": [[self.flatten(key, path), item] for key, item in pairs]}
            case deque():
                return {"deque": [self.flatten(list(value), path), value.maxlen]}
            case list() | tuple() | set():
                tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
                items = sorted(value, key=repr) if tag == "set" else value
                return {tag: [self.flatten(item, f"{path}/{i}") for i, item in enumerate(items)]}
        kind = "sparse tensor" if isinstance(value, torch.Tensor) else type(value).__name__
        raise InputError(
            f"{path} is a {kind}, which a checkpoint cannot hold. "
            "Make state of dense tensors, arrays, numbers, text, lists and mappings.",
            setting="recipe",
        )

    def key(self, tensor: torch.Tensor, path: str) -> str:
        place: object = tensor  # A rank's shard may be empty, so only the object shows a tie.
        if not is_split(tensor):
            place = (
                (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if tensor.numel() else path
            )
        if place not in self._keys:
            while path in self.tensors:  # The keys 1 and "1" spell the same path.
                path += "'"
            self._keys[place] = path
            self.tensors[path] = tensor.detach()
        return self._keys[place]


def unflatten(tree: Any, tensors: Mapping[str, Any]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    match tag:
        case "tensor":
            return tensors[content]
        case "array":
            return tensors[content].cpu().numpy()
        case "scalar":
            return tensors[content].cpu().numpy()[()]
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "dtype":
            return getattr(torch, content)
        case "dict":
            return {unflatten(key, tensors): unflatten(item, tensors) for key, item in content}
        case "counter":
            return Counter(unflatten(content, tensors))
        case "defaultdict":
            return defaultdict(_FACTORIES[content[0]], unflatten(content[1], tensors))
        case "deque":
            return deque(unflatten(content[0], tensors), content[1])
    return _COLLECTIONS[tag](unflatten(item, tensors) for item in content)

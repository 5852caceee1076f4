"""The default export: the model's weights under their own names, one tensor in memory at a time."""

from collections.abc import Iterator

from orchestrator.checkpoint.reading import CheckpointReader
from orchestrator.checkpoint.tensorfile import encode_header
from orchestrator.store import Store


def export_weights(reader: CheckpointReader, target: Store) -> None:
    """Tied names are each written out, so that a strict `load_state_dict` takes the file as it is."""
    manifest = reader.manifest
    keys = dict(sorted(manifest.state.weights.items(), key=lambda item: -manifest.tensors[item[1]].item_size))

    def chunks() -> Iterator[bytes | memoryview]:
        yield encode_header({name: manifest.tensors[key] for name, key in keys.items()})[0]
        yield from (memoryview(reader.read(key)) for key in keys.values())

    target.put("model.safetensors", chunks())

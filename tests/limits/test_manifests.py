"""A manifest with a valid hash may still hold anything."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.checkpoint import manifest as manifests
from orchestrator.checkpoint.manifest import MOST_MANIFEST_BYTES, Damaged, Manifest, SaveId, digest
from orchestrator.checkpoint.reader import CheckpointReader, find_damage, read_manifest
from orchestrator.checkpoint.tensors import from_bytes
from orchestrator.errors import InputError, RunError
from orchestrator.placement import Mesh, Piece, Spread, StoredTensor
from orchestrator.store import open_store

STORED = Path(__file__).parents[1] / "compatibility/format-2/run"
SAVE = SaveId(7, 1, 1)
FILE = SAVE.file(0, frozen=False)
WRITTEN = (STORED / SAVE.manifest_key).read_bytes()
FIELDS = {key: value for key, value in json.loads(WRITTEN).items() if key != "hash"}
BIAS = ("tensors", "model/0.bias")
PIECE = (*BIAS, "pieces", 0)
GONE = object()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    shutil.copytree(STORED / SAVE.folder, folder / SAVE.folder)
    return open_store(folder)


def put(store, fields):
    hashed = fields | {"hash": digest(json.dumps(fields).encode())}
    store.put(SAVE.manifest_key, json.dumps(hashed).encode(), durable=False)


def changed(place, value):
    parent = fields = copy.deepcopy(FIELDS)
    for key in place[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return fields


def places(value, place=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*place, key)
        yield from places(item, (*place, key))


def test_a_stored_manifest_is_written_again_as_it_was():
    assert Manifest.decode(WRITTEN).encode() == WRITTEN


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("format",), GONE, "names no format"),
        (("format",), "1", "names no format"),
        (("id",), [7, 2, 1], "belongs in checkpoints/step-00000007-2.1"),
        (("state", "progress", "step"), 3, "has the state of step 3"),
        (("state", "progress", "position", "offset"), -1, "before the start of the data"),
        (("state", "tree", "model"), GONE, "no state under model"),
        (("state", "tree", "model", "dict", 0, 1), {"pickle": "x"}, "no state under model"),
        (("state", "weights", "0.bias"), "other", "names the tensor 'other'"),
        (("frozen",), ["other"], "names the tensor 'other'"),
        (("files", FILE, "size"), 0, "0 bytes and a header of"),
        (("files", FILE, "size"), 2**62, "bytes and a header of"),
        ((*BIAS, "dtype"), "F128", "cannot be read at 'tensors.model/0.bias.dtype'"),
        ((*BIAS, "shape"), [2**40], "do not add up"),
        ((*BIAS, "shape"), [0, 2**70], "a shape that no tensor can have"),
        ((*PIECE, "start"), [0, 0], "do not add up"),
        ((*PIECE, "offset"), 2**70, "outside the data"),
        ((*PIECE, "file"), "../other/rank-0.safetensors", "not one of its files"),
    ],
)
def test_odd_contents_are_damage(store, place, value, message):
    put(store, changed(place, value))

    assert message in find_damage(store, SAVE)


@pytest.mark.parametrize("name", ["../{}/copy.safetensors", "{root}/copy.safetensors", "copy.safetensors"])
def test_it_cannot_point_to_any_other_file(store, name):
    root = Path(store.url)
    shutil.copy(root / FILE, root / "copy.safetensors")
    put(store, json.loads(json.dumps(FIELDS).replace(FILE, name.format(root.name, root=root))))

    assert "which is not a checkpoint's file" in find_damage(store, SAVE)


def test_a_newer_format_is_refused_by_name(store):
    put(store, {"format": 4})

    with pytest.raises(InputError, match="in format 4, and this version reads up to 3"):
        read_manifest(store, SAVE)


ODD = st.sampled_from(
    [GONE, None, True, -1, 0, 1, 2**31, 2**70, 0.5, "", "..", "\0", FILE, [], [0], [[]], {}]
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([place for place in places(FIELDS) if place != ("format",)]), ODD)
def test_any_change_gives_the_same_bytes_or_damage(store, place, value):
    put(store, changed(place, value))
    original = CheckpointReader(open_store(STORED), SAVE)

    if find_damage(store, SAVE) is None:
        reader = CheckpointReader(store, SAVE)
        assert set(reader.manifest.state.weights.values()) <= set(reader.manifest.tensors)
        for key, stored in reader.manifest.tensors.items():
            assert reader.read(key) == original.read(key)
            assert from_bytes(reader.read(key), stored).shape == original.manifest.tensors[key].shape


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, len(WRITTEN) - 1), st.binary(max_size=3))
def test_any_other_bytes_are_damage_or_say_the_same(at, inserted):
    try:
        manifest = Manifest.decode(WRITTEN[:at] + inserted + WRITTEN[at + 1 :])
    except Damaged as error:
        assert str(error) in ("its manifest cannot be read", "its manifest does not match its hash")
    else:
        assert manifest.encode() == WRITTEN


def cut(shape, spread, mesh, save=SAVE):
    """Returns a tensor's record as the ranks of a mesh would save it."""
    ranks = range(mesh.data * mesh.tensor)
    regions = {spread.region(shape, mesh, mesh.coordinates(rank)): rank for rank in ranks}
    pieces = [
        Piece(**dict(region), file=save.file(rank, frozen=False), offset=10**10, hash="0" * 32)
        for region, rank in regions.items()
        if region.numel
    ]
    return StoredTensor(dtype="F32", shape=shape, pieces=pieces)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.builds(Spread, tensor_axis=st.sampled_from([None, 0, 1]), sharded=st.booleans()),
    st.builds(Mesh, st.just(1), st.integers(1, 4), st.integers(1, 4)),
)
def test_every_layout_tiles_a_tensor_and_a_gap_or_an_overlap_does_not(shape, spread, mesh):
    stored = cut(shape, spread, mesh)
    first, *rest = stored.pieces

    assert stored.is_tiled
    for pieces in (rest, [first, first, *rest], *([[first, first, *rest[1:]]] if rest else [])):
        assert not stored.model_copy(update={"pieces": tuple(pieces)}).is_tiled


def test_the_limit_holds_405_billion_parameters_sharded_over_1024_ranks():
    parameters = 126 * 9 + 3  # The number of parameter tensors in Llama 3.1.
    largest = cut((53248, 16384), Spread(sharded=True), Mesh(data=1024), SaveId(10**7, 100, 100))
    each = len(json.dumps(largest.model_dump()))

    # The factor 3 adds Adam's two moments, and the factor 2 is a margin.
    assert 2 * (3 * parameters * each) < MOST_MANIFEST_BYTES


def with_extra_state(manifest, value):
    tree = manifest.state.tree | {"extra_state": {"dict": [["mine", value]]}}
    return manifest.model_copy(update={"state": manifest.state.model_copy(update={"tree": tree})})


def test_one_that_takes_several_requests_is_read(store):
    large = with_extra_state(Manifest.decode(WRITTEN), "x" * 2**20)
    store.put(SAVE.manifest_key, large.encode(), durable=False)

    assert read_manifest(store, SAVE) == large


def test_a_save_writes_none_that_is_too_large_or_unsound(monkeypatch):
    manifest = Manifest.decode(WRITTEN)
    monkeypatch.setattr(manifests, "MOST_MANIFEST_BYTES", len(WRITTEN))

    assert manifest.encode() == WRITTEN
    with pytest.raises(RunError, match="Step 7 was not saved: its manifest takes"):
        with_extra_state(manifest, "more").encode()
    with pytest.raises(RunError, match="Step 7 was not saved: its manifest puts"):
        manifest.model_copy(update={"files": {}}).encode()


def test_state_of_any_depth_is_read_back_or_not_saved():
    manifest, value, refused = Manifest.decode(WRITTEN), 1, []
    for depth in range(105):
        value = {"list": [value]}
        if depth > 90:
            try:
                assert Manifest.decode(with_extra_state(manifest, value).encode()).id == SAVE
            except RunError as error:
                refused.append(str(error))

    assert 0 < len(refused) < 14
    assert "nested too deeply" in refused[0]

import io
import json
import pickle

import pytest
import safetensors
import safetensors.torch
import torch

from orchestrator.checkpoint.tensorfile import MAX_HEADER_BYTES, encode_header, read_header, read_placed
from orchestrator.checkpoint.tensors import as_bytes, from_bytes, info_of
from orchestrator.errors import InputError
from orchestrator.placement import Materialize, TensorInfo

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


def every_kind():
    values = torch.arange(6.0).reshape(2, 3)
    return {str(dtype): values.to(dtype, copy=True) for dtype in DTYPES} | {
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "poids.é": torch.ones(1),
    }


def describe(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in tensors.items()}


def header_of(data):
    return read_header("w.safetensors", len(data), lambda file, start, stop: data[start:stop])


def test_the_library_reads_our_files(tmp_path):
    tensors = every_kind()
    header, offsets = encode_header({name: info_of(tensor) for name, tensor in tensors.items()})
    data = header + b"".join(map(as_bytes, tensors.values()))
    (tmp_path / "w").write_bytes(data)

    assert describe(safetensors.torch.load_file(tmp_path / "w")) == describe(tensors)
    assert safetensors.safe_open(tmp_path / "w", "pt").metadata() == {"format": "pt"}
    assert {name: stored.pieces[0].offset for name, stored in header_of(data).items()} == offsets


def test_we_read_the_librarys_files():
    data = safetensors.torch.save(every_kind(), metadata={"any": "thing"})
    read = {
        name: from_bytes(read_placed(stored, Materialize(), lambda file, a, b: data[a:b]), stored)
        for name, stored in header_of(data).items()
    }
    assert describe(read) == describe(every_kind())


def test_a_header_whose_length_looks_like_a_pickle_is_read():
    data = with_header(b"{}".ljust(0x0280))
    assert data.startswith(b"\x80\x02")
    assert header_of(data) == {}


def test_as_bytes_shares_a_contiguous_tensors_memory():
    tensor = torch.zeros(4, dtype=torch.bfloat16, requires_grad=True)
    view = as_bytes(tensor)
    tensor.data.fill_(1)
    assert bytes(view) == b"\x80\x3f" * 4


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).reshape(2, 3).T,
        torch.arange(6.0)[2:5],
        torch.arange(6.0)[3::4],
        torch.ones(1).expand(3),
        torch.tensor([1 + 2j]).conj(),
    ],
)
def test_views_give_their_own_values(tensor):
    assert torch.equal(from_bytes(as_bytes(tensor), info_of(tensor)), tensor)


def test_from_bytes_is_aligned_and_owns_its_memory():
    data = bytearray(b"\0" + b"\0\0\x80\x3f" * 2)
    tensor = from_bytes(memoryview(data)[1:], TensorInfo(dtype="F32", shape=(2,)))
    data[4] = 0
    assert tensor.data_ptr() % 64 == 0
    assert tensor.tolist() == [1, 1]


def test_a_dtype_that_cannot_be_stored_is_refused():
    with pytest.raises(InputError, match="complex128"):
        info_of(torch.zeros(1, dtype=torch.complex128))


def with_header(text, data=b""):
    return len(text).to_bytes(8, "little") + text + data


def with_entry(**changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes
    return with_header(json.dumps({"w": entry}).encode(), bytes(8))


def torch_saved():
    torch.save({"w": torch.ones(2)}, file := io.BytesIO())
    return file.getvalue()


BAD_FILES = {
    "empty": (b"", "only 0 bytes"),
    "cut in the header": (with_entry()[:20], "truncated"),
    "cut in the data": (with_entry()[:-1], "truncated"),
    "trailing bytes": (with_entry() + b"..", "2 bytes follow"),
    "torch.save": (torch_saved(), "pickle"),
    "pickle": (pickle.dumps({"w": [1, 2]}), "pickle"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page": (b"<!doctype html><p>Sign in", "web page"),
    "oversized": ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "allows 100,000,000"),
    "not JSON": (with_header(b"{\xff"), "cannot be read"),
    "deep": (with_header(b'{"a":' + b"[" * 100_000), "cannot be read"),
    "dtype": (with_entry(dtype="F33"), "'F33' is not one of"),
    "negative": (with_entry(shape=[-2]), "cannot be read at .*shape"),
    "wrong size": (with_entry(shape=[3]), "damaged header"),
    "gap": (with_entry(data_offsets=[4, 12]), "damaged header"),
}


@pytest.mark.parametrize(("data", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_refused_as_the_library_refuses_them(data, message):
    with pytest.raises(InputError, match=rf"w\.safetensors .*{message}"):
        header_of(data)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)

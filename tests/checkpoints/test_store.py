from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.store import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "store")


def test_values_come_back_whole_or_by_range(store):
    store.put("a/b/c", [b"hello ", memoryview(b"world")])
    store.put("a/d", b"")

    assert store.get("a/b/c") == b"hello world"
    assert store.get_range("a/b/c", 6, 99) == b"world"
    assert store.list("a") == {"a/b/c": 11, "a/d": 0}
    assert list(store.folders("a")) == ["b"]


def test_a_write_that_fails_leaves_the_old_value(store):
    def chunks():
        yield b"new"
        raise OSError("cut off")

    store.put("a/key", b"old")
    with pytest.raises(OSError, match="cut off"):
        store.put("a/key", chunks())

    assert store.list("a") == {"a/key": 3}
    assert store.get("a/key") == b"old"


def test_exactly_one_of_many_claims_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.put_if_absent("a/claim", bytes([n])), range(32)))

    assert won.count(True) == 1
    assert store.get("a/claim") == bytes([won.index(True)])


def test_a_missing_key(store):
    store.delete("a/none")

    assert store.list("a") == {}
    with pytest.raises(FileNotFoundError):
        store.get("a/none")


def test_no_key_points_outside(store):
    with pytest.raises(PermissionError):
        store.put("../outside", b"")

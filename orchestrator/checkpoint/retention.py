"""Which checkpoints to keep, and the removal of the rest."""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from orchestrator.checkpoint.manifest import FOLDER, SaveId
from orchestrator.spec import Checkpointing
from orchestrator.store import Store

_DELETES_AT_ONCE = 10


def expired(good: Sequence[SaveId], bests: Collection[SaveId], policy: Checkpointing) -> list[SaveId]:
    """Of the good checkpoints on the run's line, oldest first, those that have no reason to stay."""
    newest_at = {save.step: save for save in good}
    kept = set(list(newest_at.values())[-policy.keep :])
    kept.update(newest_at[step] for step in policy.keep_steps if step in newest_at)
    if policy.best:
        kept.update([save for save in good if save in bests][-1:])
    return [save for save in good if save not in kept]


def sweep(store: Store, in_use: Collection[str], owner: int) -> None:
    """Deletes the files that no manifest names: those of pruned checkpoints and of saves that never finished.

    No save of `owner` may be in flight. A later owner's files are not ours to judge.
    """
    keys = store.list(FOLDER)
    saves = {key: save for key in keys if key not in in_use and (save := SaveId.of_key(key))}
    unused = [key for key, save in saves.items() if save.owner <= owner and save.manifest_key not in keys]
    delete_all(store, unused)


def delete_all(store: Store, keys: Iterable[str]) -> None:
    """There is a file for each rank, and the controller waits for this."""
    with ThreadPoolExecutor(_DELETES_AT_ONCE if store.is_remote else 1) as pool:
        list(pool.map(store.delete, keys))

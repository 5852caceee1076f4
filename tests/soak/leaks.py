"""Measures the memory and the file descriptors of the controller and the ranks, and looks for growth."""

import os
import statistics
from collections import Counter

import psutil

_MOST_GROWTH_MIB = {"controller": 7, "rank": 12}
_MOST_NEW_DESCRIPTORS = 2


def record_usage(folder, step):
    """A rank calls this after each step."""
    controller = int((folder / "controller.json").read_text())
    with (folder / "usage").open("a") as file:
        for who, pid in (("rank", os.getpid()), ("controller", controller)):
            try:
                process = psutil.Process(pid)
                print(who, pid, step, process.memory_info().rss, process.num_fds(), file=file)
            except psutil.NoSuchProcess:
                return


def assert_no_growth(folder, last_step):
    """Checks the controller and the rank that lived through all the steps up to `last_step`."""
    rows = [line.split() for line in (folder / "usage").read_text().splitlines()]
    rows = [(who, pid, int(rss) / 2**20, int(fds)) for who, pid, n, rss, fds in rows if int(n) < last_step]
    for who in ("controller", "rank"):
        oldest = Counter(pid for name, pid, *_ in rows if name == who).most_common(1)[0][0]
        usage = [row[2:] for row in rows if row[1] == oldest]
        tenth = len(usage) // 10
        (mib, fds), (last_mib, last_fds) = (
            map(statistics.median, zip(*part, strict=True))
            for part in (usage[tenth : 2 * tenth], usage[-tenth:])
        )
        print(f"{who}: {mib:.0f} to {last_mib:.0f} MiB, {fds:.0f} to {last_fds:.0f} descriptors")
        assert len(usage) > 0.9 * last_step, f"no {who} lived long enough to show a leak"
        assert last_mib < mib + _MOST_GROWTH_MIB[who], f"the {who} leaks memory"
        assert last_fds <= fds + _MOST_NEW_DESCRIPTORS, f"the {who} leaks file descriptors"


def living_ranks():
    """Returns all ranks in this process's PID namespace, which only one part uses."""
    processes = psutil.process_iter(["name", "status"])
    return [p for p in processes if "_Rank" in p.info["name"] and p.info["status"] != psutil.STATUS_ZOMBIE]

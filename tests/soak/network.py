"""Cuts, resets and slows chosen TCP connections on the loopback of the part's own network namespace."""

import contextlib
import re
import subprocess

import psutil


def _call(*words, input=None):
    done = subprocess.run(list(map(str, words)), input=input or "", capture_output=True, text=True)
    assert done.returncode == 0, f"{words} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def _connections(rank):
    """Returns the two ports of each connection that the rank has, with its own first."""
    sockets = psutil.Process(rank.pid).net_connections("tcp")
    return {(each.laddr.port, each.raddr.port) for each in sockets if each.status == psutil.CONN_ESTABLISHED}


def _both_ways(connections):
    return {*connections, *((theirs, ours) for ours, theirs in connections)}


def to_peers(rank, ranks):
    of_peers = {ports for peer in ranks if peer != rank for ports in _connections(peer)}
    return _connections(rank) & _both_ways(of_peers)


def to_controller(rank):
    return {ports for ports in _connections(rank) if ports[1] == rank.controller_port}


@contextlib.contextmanager
def cut(connections):
    """Drops the connections' packets, and tells neither end. Yields a function that counts the dropped."""
    pairs = ", ".join(f"{source} . {target}" for source, target in _both_ways(connections))
    rule = f"tcp sport . tcp dport {{ {pairs} }} counter drop"
    chain = f"chain arriving {{ type filter hook input priority 0; {rule}; }}"
    _call("nft", "-f", "-", input=f"table inet soak {{\n{chain}\n}}\n")
    try:
        yield lambda: int(re.search(r"packets (\d+)", _call("nft", "list", "table", "inet", "soak"))[1])
    finally:
        _call("nft", "delete", "table", "inet", "soak")


def reset(connections):
    """Aborts the connections, and returns how many sockets the kernel closed."""
    chosen = " or ".join(f"( sport = :{source} and dport = :{target} )" for source, target in connections)
    return len(_call("ss", "--kill", "--no-header", "--tcp", "--numeric", chosen).splitlines())


@contextlib.contextmanager
def slowed(connections, kbit_per_s):
    """Yields a function that counts how often a packet has had to wait."""
    commands = [
        "qdisc add dev lo root handle 1: htb",
        f"class add dev lo parent 1: classid 1:1 htb rate {kbit_per_s}kbit burst 256 cburst 256",
        *(
            f"filter add dev lo parent 1: protocol ip u32 match ip sport {source} 0xffff "
            f"match ip dport {target} 0xffff flowid 1:1"
            for source, target in _both_ways(connections)
        ),
    ]
    _call("tc", "-batch", "-", input="\n".join(commands) + "\n")
    try:
        yield lambda: int(re.search(r"overlimits (\d+)", _call("tc", "-s", "qdisc", "show", "dev", "lo"))[1])
    finally:
        _call("tc", "qdisc", "delete", "dev", "lo", "root")

"""What ranks on several machines settle before torch's process group starts."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from ftrain.core.errors import RunError

_VIRTUAL = ("docker", "veth", "br-", "virbr", "cni")
_FIRST_PAUSE, _LONGEST_PAUSE, _REMIND_SECONDS = 0.005, 0.5, 30


def meet(place: str, timeout: float) -> tuple[dist.Store, int, int]:
    """Joins the rendezvous at the URL `place`. Returns a store for this start alone, the rank and the world size."""
    reminder = threading.Timer(_REMIND_SECONDS, _remind)
    reminder.start()
    try:
        store, rank, size = next(dist.rendezvous(place, timeout=timedelta(seconds=timeout)))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            attempt = this_attempt(dist.PrefixStore("ftrain", store), rank, size, timeout)
            store = dist.PrefixStore(f"attempt-{attempt}", store)
        return store, rank, size
    finally:
        reminder.cancel()


def _remind() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        size, host = os.environ.get("WORLD_SIZE"), os.environ.get("MASTER_ADDR")
        logging.getLogger("ftrain").warning(f"Still waiting for all {size} ranks to start, and to meet at {host}.")


def this_attempt(store: dist.Store, rank: int, size: int, timeout: float) -> int:
    """Returns a number that identifies this start of the ranks, and is the same on all of them.

    torchrun keeps its store through a restart, with the dead ranks' addresses, and each of its agents counts
    restarts by itself. So rank 0 opens an attempt, and it holds once each other rank has been the first to claim its
    place in it.
    """

    def wait(is_over: Callable[[], bool]) -> None:
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while not is_over():
            if time.monotonic() > deadline:
                raise RunError(f"Rank {rank} waited {timeout:g} s for all {size} ranks to start. Check the others.")
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    if rank == 0:
        attempt = store.add("attempts", 1)
        wait(lambda: store.add(f"claims/{attempt}", 0) == size - 1)
        store.add(f"complete/{attempt}", 1)
        return attempt
    seen, claimed = 0, False

    def has_joined() -> bool:
        nonlocal seen, claimed
        if (newest := store.add("attempts", 0)) != seen:
            seen, claimed = newest, store.add(f"claims/{newest}/{rank}", 1) == 1
            store.add(f"claims/{newest}", claimed)
        return claimed and bool(store.add(f"complete/{seen}", 0))

    wait(has_joined)
    return seen


def choose_interface() -> None:
    """Points gloo at a real network interface, if the run spans machines and the hostname resolves to loopback.

    gloo listens on the hostname's address, and the other machines could not reach it there.
    """
    env, first = os.environ, os.environ.get("MASTER_ADDR", "localhost")
    is_one_machine = env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE") or first == "localhost" or _is_loopback(first)
    if "GLOO_SOCKET_IFNAME" in env or is_one_machine or not _is_loopback(_address_of(socket.gethostname())):
        return
    real = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not _is_loopback(each.address) and not name.startswith(_VIRTUAL)
    }
    if name := real.get(_address_towards(first)) or next(iter(real.values()), None):
        env["GLOO_SOCKET_IFNAME"] = name


def _address_of(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError:
        return "127.0.0.1"


def _address_towards(name: str) -> str:
    """Returns this machine's address on the route to `name`, or "". Connecting a datagram socket sends nothing."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((name, 1))
        return probe.getsockname()[0]
    return ""


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False

"""Several hosts on one machine: network and pid namespaces, on networks with no way out."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.support.processes import end_tree, wait_for

# orch and the job have a network each, so that a test can cut the one and not the other.
SUBNETS = {"control": "10.77.0", "training": "10.78.0"}
HEAD_IP = f"{SUBNETS['control']}.1"

_CLONE_NEWNET = 0x40000000
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_make_hosts():
    if not all(shutil.which(tool) for tool in ("unshare", "nsenter", "ip")):
        return False
    probe = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


@contextlib.contextmanager
def head_network():
    """Moves this thread, and so whatever it starts, into a network namespace with two bridges."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            ip("link set lo up")
            for name, subnet in SUBNETS.items():
                # Otherwise a bridge takes its address from its ports, and changes it with them.
                ip(f"link add {name} address 02:00:00:00:00:{subnet.split('.')[1]} type bridge")
                ip(f"link set {name} up")
            ip(f"address add {HEAD_IP}/24 dev control")
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


class Host:
    """Sees only its own processes. A command runs on it behind `prefix`."""

    def __init__(self, number):
        self.number, self.name = number, f"host-{number}"
        self.ips = {name: f"{subnet}.{number + 2}" for name, subnet in SUBNETS.items()}

    def __enter__(self):
        self._holder = subprocess.Popen([*_UNSHARE, "sleep", "infinity"])
        holder = psutil.Process(self._holder.pid)
        [init] = wait_for(lambda: [p for p in holder.children() if p.name() == "sleep"], "a host")
        self.prefix = ["nsenter", f"--target={init.pid}", "--net", "--pid", "--mount"]
        ip("link set lo up", self.prefix)
        for name, address in self.ips.items():
            ip(f"link add {name}{self.number} type veth peer name {name} netns {init.pid}")
            ip(f"link set {name}{self.number} master {name} up")
            ip(f"address add {address}/24 dev {name}", self.prefix)
            ip(f"link set {name} up", self.prefix)
        return self

    def __exit__(self, *_):
        end_tree(self._holder)

    @contextlib.contextmanager
    def cut_off(self):
        """From the head and the store, silently. Its ranks still reach the others."""
        ip(f"link set control{self.number} nomaster")
        try:
            yield
        finally:
            ip(f"link set control{self.number} master control")

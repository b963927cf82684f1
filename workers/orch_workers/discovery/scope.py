"""Whose job a process belongs to, and whether this worker may profile it.

A pod writes its own environment and files, so neither says which namespace it is in. The kernel
says which cgroup it is in, which is named after the pod's UID, and the kubelet keeps a log folder
named NAMESPACE_POD_UID for each pod that it runs.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

NAMESPACES_VARIABLE = "ORCH_NAMESPACES"
POD_LOGS_VARIABLE = "ORCH_POD_LOGS"

# `podUID` under cgroupfs, `kubepods-QOS-podUID.slice` under systemd, which has `_` for `-`. A
# static pod's UID has no dashes. From inside a cgroup namespace the parents read as `..`.
_POD_CGROUP = re.compile(r"[/-]pod([0-9a-f][0-9a-f_-]{31,35})(?=$|[/.])")
# Kubernetes draws a generated name's tail from these characters.
_TAIL = "[bcdfghjklmnpqrstvwxz2456789]{5}"
# A JobSet's pod has the name of the JobSet, that of a replicated job, and then this.
_INDEXES = rf"-\d+-\d+-{_TAIL}"
_SUBDOMAIN = re.compile(rb"\s[a-z0-9-]+\.([a-z0-9-]+)\.[a-z0-9-]+\.svc\.")
_HOSTS, _HOSTS_BYTES = "/proc/{pid}/root/etc/hosts", 4096
# How each kind of job names its pods. A worker may not ask the API server who owns one.
_POD_NAMES = {
    "RayJob": rf"(.+?)(?:-raycluster)?-{_TAIL}-(?:head|.+-worker)(?:-{_TAIL})?",
    "PyTorchJob": r"(.+)-(?:master|worker)-\d+",
    "TrainJob": rf"(.+?)(?:-trainer)?-node{_INDEXES}",
    # With more dashes, the name does not show where the JobSet's ends. The pod's Job is then used.
    "JobSet": rf"([^-]+(?:-\d[^-]*)*)-[a-z][^-]*{_INDEXES}",
    "Job": rf"(.+?)(?:-\d+)?-{_TAIL}",
}


class Pod(NamedTuple):
    namespace: str
    name: str

    def owner(self, subdomain: str | None) -> str | None:
        """Return the name of the job that made it. A JobSet gives its own as the subdomain."""
        if subdomain and re.fullmatch(rf"{re.escape(subdomain)}-.+{_INDEXES}", self.name):
            return subdomain
        matches = (re.fullmatch(pattern, self.name) for pattern in _POD_NAMES.values())
        return next((match[1] for match in matches if match), None)


def pod_of(pid: int) -> Pod | None:
    return pod_in(Path(f"/proc/{pid}/cgroup").read_bytes().decode(errors="replace"))


def scope_of(pid: int, pod: Pod | None) -> str:
    """Return the namespace of a process's pod, or else its user."""
    return pod.namespace if pod else psutil.Process(pid).username()


def subdomain_of(pid: int) -> str | None:
    """Return the subdomain of a process's pod, which the kubelet writes in its hosts file."""
    try:
        # The pod may have put a pipe or a link there.
        hosts = os.open(_HOSTS.format(pid=pid), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            found = _SUBDOMAIN.search(os.read(hosts, _HOSTS_BYTES))
        finally:
            os.close(hosts)
    except OSError:
        return None
    return found[1].decode() if found else None


def may_profile(pid: int) -> bool:
    return NAMESPACES_VARIABLE not in os.environ or is_allowed(pod_of(pid))


def is_allowed(pod: Pod | None) -> bool:
    """Check the list of namespaces, if any. Not even `*` allows a process outside every pod."""
    listed = os.environ.get(NAMESPACES_VARIABLE)
    if listed is None:
        return True
    return pod is not None and bool({pod.namespace, "*"} & set(listed.replace(",", " ").split()))


def pod_in(cgroups: str) -> Pod | None:
    """Return the pod for the text of /proc/PID/cgroup, if all its lines agree on one."""
    lines = [uids for line in cgroups.split("\n") if (uids := _POD_CGROUP.findall(line))]
    if not lines:
        return None
    pods = _pods()
    found = {_outermost(uids, pods) for uids in lines} - {None}
    return found.pop() if len(found) == 1 else None


def _outermost(uids: list[str], pods: dict[str, Pod]) -> Pod | None:
    """Return the outermost known pod, since a pod may name cgroups below its own."""
    return next(filter(None, (pods.get(uid.replace("_", "-")) for uid in uids)), None)


def _pods() -> dict[str, Pod]:
    """Return each pod by its UID. No part of a folder's name can hold a `_`."""
    folder = Path(os.environ.get(POD_LOGS_VARIABLE) or "/var/log/pods")
    try:
        names = [path.name.split("_") for path in folder.iterdir()]
    except OSError as error:
        if NAMESPACES_VARIABLE not in os.environ:
            return {}
        raise LookupError(
            f"the worker cannot tell pods' namespaces without {folder} ({error.strerror}): "
            f"mount the kubelet's pod log folder there, or set {POD_LOGS_VARIABLE}"
        ) from error
    return {parts[2]: Pod(parts[0], parts[1]) for parts in names if len(parts) == 3}

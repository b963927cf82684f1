import getpass
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from orch_workers import checkup
from orch_workers.discovery import find_processes, find_ranks, scope
from orch_workers.discovery.process import Process
from orch_workers.samplers import system

UID = "6f1c0e52-93ab-4d07-b1e4-0a7c55d9f3e8"
SLICED = UID.replace("-", "_")
OTHER_UID = "b02d7a14-5c6e-48f9-8d30-e19f4ab6c772"
STATIC_UID = "9e4b1f7c3a2d48e6b5c0d1f2a3b4c5d6"
CONTAINER = "c4" * 32
CGROUPFS = f"/kubepods/burstable/pod{UID}/{CONTAINER}"
SYSTEMD = (
    "/kubepods.slice/kubepods-besteffort.slice/"
    f"kubepods-besteffort-pod{SLICED}.slice/cri-containerd-{CONTAINER}.scope"
)


def namespace_in(cgroups):
    pod = scope.pod_in(cgroups)
    return pod and pod.namespace


def v1(path):
    return f"11:rdma:/\n4:memory:{path}\n2:cpu,cpuacct:{path}\n1:name=systemd:{path}\n0::/\n"


@pytest.fixture(autouse=True)
def pod_logs(tmp_path, monkeypatch):
    for name in (f"vision_train-0_{UID}", f"bank_api_{OTHER_UID}", f"system_etcd_{STATIC_UID}"):
        (tmp_path / name).mkdir()
    (tmp_path / "lost+found").mkdir()
    monkeypatch.setenv("ORCH_POD_LOGS", str(tmp_path))
    monkeypatch.delenv("ORCH_NAMESPACES", raising=False)


@pytest.mark.parametrize(
    "cgroups",
    [
        v1(CGROUPFS),
        v1(SYSTEMD),
        f"0::{CGROUPFS}\n",
        f"0::{SYSTEMD}\n",
        f"0::/kubepods/pod{UID}/{CONTAINER}\n",
        f"0::/kubepods.slice/kubepods-pod{SLICED}.slice/crio-{CONTAINER}.scope/container\n",
        v1(f"/system.slice/containerd.service/kubepods-pod{SLICED}.slice:cri-containerd:c4"),
        f"0::/../../pod{UID}/{CONTAINER}\n",
        f"0::/../../kubepods-burstable-pod{SLICED}.slice/cri-containerd-{CONTAINER}.scope\n",
        f"0::/kubepods/pod{'a' * 32}/{CONTAINER}/kubelet{CGROUPFS}\n",
    ],
    ids=[
        "v1 cgroupfs",
        "v1 systemd",
        "v2 cgroupfs",
        "v2 systemd",
        "guaranteed",
        "CRI-O",
        "mixed drivers",
        "cgroupfs from a cgroup namespace",
        "systemd from a cgroup namespace",
        "a node that is itself a pod",
    ],
)
def test_a_cgroup_gives_its_pods_namespace(cgroups):
    assert namespace_in(cgroups) == "vision"


def test_a_static_pod_has_a_namespace():
    assert namespace_in(f"0::/kubepods/pod{STATIC_UID}/{CONTAINER}\n") == "system"


def test_a_pod_gains_nothing_by_naming_a_cgroup_after_another():
    assert namespace_in(f"0::{CGROUPFS}/kubepods/pod{OTHER_UID}\n") == "vision"


@pytest.mark.parametrize(
    "cgroups",
    [
        "",
        "0::/\n",
        "0::/user.slice/user-1000.slice/session-3.scope\n",
        v1(f"/docker/{CONTAINER}"),
        f"0::/machine.slice/libpod-{CONTAINER}.scope\n",
        f"0::/kubepods/pod{'a' * 32}/{CONTAINER}\n",
        f"4:memory:{CGROUPFS}\n1:cpu:/kubepods/pod{OTHER_UID}\n",
    ],
    ids=["empty", "root", "login", "docker", "podman", "unknown pod", "two pods"],
)
def test_other_cgroups_give_none(cgroups):
    assert namespace_in(cgroups) is None


def test_without_the_kubelets_folder_only_a_worker_with_a_list_complains(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_POD_LOGS", str(tmp_path / "absent"))
    assert namespace_in(v1(CGROUPFS)) is None
    monkeypatch.setenv("ORCH_NAMESPACES", "vision")
    with pytest.raises(LookupError, match=r"absent.*ORCH_POD_LOGS"):
        namespace_in(v1(CGROUPFS))


@pytest.fixture(scope="module")
def rank():
    """It claims a namespace, as any pod could."""
    claims = {"RANK": "0", "POD_NAMESPACE": "vision", "ORCH_NAMESPACES": "*"}
    command = [sys.executable, "-c", "print(flush=True); input()", f"marker-{time.time_ns()}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | claims, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize(
    ("listed", "namespace", "expected"),
    [
        (None, None, getpass.getuser()),
        (None, "vision", "vision"),
        ("speech, vision", "vision", "vision"),
        ("*", "vision", "vision"),
        ("speech,vision-dev", "vision", None),
        ("", "vision", None),
        ("vision", None, None),
        (getpass.getuser(), None, None),
        ("*", None, None),
    ],
)
def test_a_worker_finds_only_its_namespaces(rank, monkeypatch, listed, namespace, expected):
    if listed is not None:
        monkeypatch.setenv("ORCH_NAMESPACES", listed)
    # Only a kubelet can put a process in a pod: tests/k8s/run does this with one.
    monkeypatch.setattr(psutil, "pids", lambda: [rank.pid])
    if namespace:
        monkeypatch.setattr(scope, "pod_in", lambda _: scope.Pod(namespace, "llama-worker-3"))
    if expected is None:
        monkeypatch.setattr(Process, "read", lambda _: pytest.fail("its environment was read"))

    by_pid = find_processes("node", [rank.pid], None)
    by_match = find_processes("node", [], rank.args[-1])
    for found in (find_ranks("node"), by_pid, by_match):
        assert [process.scope for process in found] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("llama-7b-master-0", "llama-7b"),
        ("llama-7b-worker-12", "llama-7b"),
        ("llama-7b-node-0-3-x7k2q", "llama-7b"),
        ("llama-7b-raycluster-v9bq4-head-s2m8z", "llama-7b"),
        ("llama-7b-v9bq4-gpu-group-worker-s2m8z", "llama-7b"),
        ("llama-7b-1-x7k2q", "llama-7b"),
        ("llama-7b-x7k2q", "llama-7b"),
        ("llama-7b-trainer-node-0-3-x7k2q", "llama-7b"),
        ("llama-7b-workers-0-3-x7k2q", "llama-7b"),
        ("llama-gpu-workers-0-3-x7k2q", "llama-gpu-workers-0"),
        ("notebook", None),
    ],
)
def test_a_pods_name_shows_its_job(name, owner):
    assert scope.Pod("vision", name).owner(None) == owner


@pytest.mark.parametrize(
    ("subdomain", "owner"),
    [("llama", "llama"), ("llama-gpu", "llama-gpu"), ("shared", "llama-gpu-workers-0")],
)
def test_a_jobset_is_told_from_its_replicated_job_by_the_subdomain(
    rank, monkeypatch, tmp_path, subdomain, owner
):
    host = "llama-gpu-workers-0-3"
    (tmp_path / "hosts").write_text(
        "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n"
        f"10.0.0.7\t{host}.{subdomain}.vision.svc.cluster.local\t{host}\n"
    )
    monkeypatch.setattr(scope, "_HOSTS", str(tmp_path / "hosts"))
    monkeypatch.setattr(psutil, "pids", lambda: [rank.pid])
    monkeypatch.setattr(scope, "pod_in", lambda _: scope.Pod("vision", f"{host}-x7k2q"))

    [found] = find_ranks("node")

    assert found.names[-1] == owner


def test_a_rank_has_its_pod_and_answers_to_the_job_that_made_it(rank, monkeypatch):
    monkeypatch.setattr(psutil, "pids", lambda: [rank.pid])
    monkeypatch.setattr(scope, "pod_in", lambda _: scope.Pod("vision", "llama-worker-3"))

    [found] = find_ranks("node")

    assert (found.pod, found.names[-1]) == ("llama-worker-3", "llama")


def test_doctor_names_a_pod_that_the_kernel_hides(rank, monkeypatch):
    monkeypatch.setattr(psutil, "pids", lambda: [rank.pid])
    monkeypatch.setattr(scope, "pod_in", lambda _: scope.Pod("vision", "confined"))
    monkeypatch.setattr(Path, "readlink", mock.Mock(side_effect=PermissionError))

    [check] = (one for one in checkup.check_machine("node") if one.name == "ptrace")

    assert check.status == "failed" and "vision/confined" in check.detail


@pytest.mark.parametrize(
    ("namespace", "is_named"), [("vision", True), ("bank", False), (None, False)]
)
def test_a_busy_process_is_named_only_to_its_own_namespace(rank, monkeypatch, namespace, is_named):
    monkeypatch.setenv("ORCH_NAMESPACES", "vision,bank")
    monkeypatch.setattr(scope, "pod_in", lambda _: namespace and scope.Pod(namespace, "pod"))

    busy = busiest(monkeypatch, rank.pid, job_scope="vision")

    assert (busy.pid == rank.pid, "python" in busy.name) == (is_named, is_named)


@pytest.mark.parametrize(("user", "is_named"), [(getpass.getuser(), True), ("someone", False)])
def test_outside_pods_a_process_is_named_only_to_its_own_user(rank, monkeypatch, user, is_named):
    monkeypatch.setattr(scope, "pod_in", lambda _: None)

    busy = busiest(monkeypatch, rank.pid, job_scope=user)

    assert (busy.pid == rank.pid, "python" in busy.name) == (is_named, is_named)


def test_another_users_orch_is_not_named(rank, monkeypatch):
    monkeypatch.setattr(scope, "pod_in", lambda _: None)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {system.OWN_PROCESS_VARIABLE: "1"})
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)

    busy = busiest(monkeypatch, rank.pid, job_scope="someone")

    assert (busy.owner, busy.pid) == ("orch", 0)


def busiest(monkeypatch, pid, job_scope):
    monkeypatch.setattr(system, "_cpu_by_process", lambda: {pid: 100})
    sampler = object.__new__(system.SystemSampler)
    target = mock.Mock(process=mock.Mock(pid=0, scope=job_scope))
    vars(sampler).update(
        site=mock.Mock(targets={0: target}),
        _began_s=time.monotonic() - 1,
        _cpu_before={},
        _ranks=[],
    )
    [busy] = sampler._busiest()
    return busy

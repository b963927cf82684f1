"""An orch cluster over several hosts, with its store in S3."""

import contextlib
import secrets
from dataclasses import dataclass

from tests.support.hosts import HEAD_IP, Host, head_network
from tests.support.s3 import S3Server
from tests.support.service import Up


@dataclass
class Spread:
    s3: S3Server
    head: Up
    hosts: list[Host]
    nodes: list[Up]

    def wait_until_ready(self):
        self.head.wait_until_ready()
        for host, node in zip(self.hosts, self.nodes, strict=True):
            node.wait_until_ready(host.prefix)


@contextlib.contextmanager
def spread_cluster(folder, count, wrapper=lambda name: ()):
    """The nodes start first, and so wait for their head. `wrapper` goes before each `orch up`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(head_network())
        s3 = stack.enter_context(S3Server(folder / "s3", HEAD_IP))
        shared = s3.env | {"ORCH_RAY_TOKEN": secrets.token_hex(16)}
        hosts = [stack.enter_context(Host(number)) for number in range(count)]
        nodes = [
            Up(
                folder / host.name,
                *("--join", HEAD_IP, "--node-name", host.name),
                env=shared,
                prefix=[*host.prefix, *wrapper(host.name)],
            )
            for host in hosts
        ]
        head = Up(
            folder / "head",
            *("--host", "0.0.0.0", "--no-worker", "--store", s3.new_store()),
            env=shared | {"ORCH_TOKEN": secrets.token_hex(16)},
            prefix=wrapper("head"),
        )
        for up in (*nodes, head):
            stack.enter_context(up)
        cluster = Spread(s3, head, hosts, nodes)
        cluster.wait_until_ready()
        yield cluster

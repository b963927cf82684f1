"""Starts the jobs that have several roles, or that serve."""

from tests.support.live import LiveJob
from tests.support.processes import free_port


def rl_job(out, link="pipe", shape="one", start="fork", **options):
    return LiveJob(out, link, shape, start, free_port(), script="roles.py", ranks=None, **options)


def server(out, *options):
    return LiveJob(out, *options, script="server.py", ranks=None)

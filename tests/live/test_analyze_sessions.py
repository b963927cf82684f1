"""Sessions that are taken away and analysed again: a live gloo job's, and one in S3."""

import gzip
import json

import pytest
from msgspec.structs import replace

import orch
from orch.offline.exports import write_timeline_file
from orch.sources import open_source
from tests.support import kineto
from tests.support.live import LiveJob


@pytest.fixture(scope="module")
def session(client, tmp_path_factory):
    with LiveJob(tmp_path_factory.mktemp("job")) as job:
        return client.profile(job.name, steps=3)


def test_a_download_gives_the_live_summary_even_from_raw_files_alone(session, tmp_path):
    folder = session.download(tmp_path / "copy")
    live = replace(session.summary, session=None)
    assert replace(orch.analyze(tmp_path), session=None) == live
    for digest in folder.rglob("digest.msgpack"):
        digest.unlink()
    again = orch.analyze(folder)
    assert (again.session.id, replace(again, session=None)) == (session.id, live)


def test_a_rank_that_was_not_downloaded_is_not_called_ok(session, tmp_path):
    summary = orch.analyze(session.download(tmp_path, ranks=[1]))
    assert [rank.status for rank in summary.ranks] == ["missing", "ok"]


def test_every_collective_is_in_the_timeline(session, tmp_path):
    def count(data):
        return sum(e.get("name") == "gloo:all_reduce" for e in json.loads(data)["traceEvents"])

    raw = [gzip.decompress(session.read(key)) for key in session.files if "pt.trace" in key]
    with open_source(session.url) as source:
        write_timeline_file(source.traces(), source.summary, tmp_path / "t.json")
    assert count((tmp_path / "t.json").read_bytes()) == sum(map(count, raw)) > 0


def test_a_session_saved_to_s3_is_analysed_from_there(s3, tmp_path):
    for rank in (0, 1):
        kineto.write(tmp_path / f"{rank}.json", rank=rank)
    saved = orch.analyze(tmp_path, save=True, job="a b/c", store="s3://analyses/store")
    again = orch.analyze(saved.session.url)
    assert (again.session, again.ranks) == (saved.session, saved.ranks)

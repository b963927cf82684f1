"""A live gloo session, taken away and analysed again."""

import gzip
import json

import pytest
from msgspec.structs import replace

import orch
from orch.offline import timeline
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
    with timeline.from_session(session.url, None, None) as sources:
        timeline.write_file(sources, tmp_path / "t.json", None, None, None)
    assert count((tmp_path / "t.json").read_bytes()) == sum(map(count, raw)) > 0

import socket
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import msgspec
import pytest

from orch import analyze, locations
from orch_analysis.errors import InputError
from tests.support import kineto


def test_a_remote_folder_is_read_recursively_and_checkpoints_stay(tmp_path):
    files = fsspec.filesystem("memory")
    root = f"memory://{tmp_path.name}"
    files.pipe(f"{root}/a/rank[0].json", kineto.document(kineto.steps()))
    files.pipe(f"{root}/b/rank-1.json", kineto.document(kineto.steps(), rank=None)[:-900])
    files.pipe(f"{root}/model.pt", b"weights")
    summary = analyze(root)
    assert [rank.status for rank in summary.ranks] == ["ok", "partial"]
    assert summary.ranks[1].reason.startswith(f"{root}/b/rank-1.json is cut off")
    assert "model.pt" not in str(summary.warnings)


def test_a_signed_link_is_read_and_its_signature_is_not_repeated(tmp_path):
    kineto.write(tmp_path / "t.json.gz", rank=None)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        summary = analyze(f"http://127.0.0.1:{server.server_port}/t.json.gz?signature=secret")
        server.shutdown()
    assert summary.ranks[0].gpu.span_us == 1800
    stored = msgspec.json.encode(summary)
    assert b"t.json.gz" in stored and b"secret" not in stored


def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(locations, "STALL_TIMEOUT_S", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(InputError, match=r"nothing arrived for 0\.3 s"),
    ):
        analyze(f"http://127.0.0.1:{silent.getsockname()[1]}/t.json")


@pytest.mark.parametrize(("url", "cause"), [("memory://no", "does not exist"), ("zz://a", "zz")])
def test_a_bad_url_is_an_input_error(url, cause):
    with pytest.raises(InputError, match=cause):
        analyze(url)


def test_a_failed_download_drops_the_rest_and_leaves_none_running():
    begun, ended = [], []

    def fetch(item):
        if item == 0:
            raise InputError("refused")
        begun.append(item)
        time.sleep(0.02)
        ended.append(item)

    with pytest.raises(InputError, match="refused"):
        locations.download_all(fetch, range(1000))
    assert len(begun) == len(ended) < 999

"""What a reference means, and what opening it gives."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest

import orch
from orch.sources import open_source
from orch_storage import layout
from tests.support import kineto

FIXTURE = Path(__file__).parents[2] / "fixtures" / "session-v1"
MANIFEST = json.loads((FIXTURE / layout.MANIFEST).read_text())
ID = MANIFEST["id"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The folder of the only session in the store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCH_STORE", "store")
    return shutil.copytree(FIXTURE, tmp_path / "store" / MANIFEST["scope"] / MANIFEST["job"] / ID)


@pytest.mark.parametrize("kind", ["latest", "prefix", "object", "folder", "url"])
def test_every_kind_of_reference_gives_the_summary_digests_and_files(folder, tmp_path, kind):
    url = f"memory://{tmp_path.name}/{ID}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    references = {"latest": "latest", "prefix": ID[:10], "folder": folder, "url": url}

    with open_source(references.get(kind) or orch.Client().session()) as source:
        assert source.summary.session.id == ID
        assert [digest.rank for digest in source.digests()] == [0, 1]
        with source.traces()[1]() as trace:
            assert trace.read() == (folder / "rank-00001/rank-1.pt.trace.json.gz").read_bytes()
        paths = {file.path.name: file.path for file in source.files()}
        assert paths[layout.SUMMARY].read_bytes() == (folder / layout.SUMMARY).read_bytes()
    assert paths[layout.SUMMARY].exists() == (kind == "folder")


def test_loose_traces_give_their_digests(tmp_path):
    with open_source(kineto.write(tmp_path / "a.json", rank=3)) as source:
        assert [digest.rank for digest in source.digests()] == [3]


def test_a_path_hides_an_id_only_from_a_caller_that_can_use_it(tmp_path):
    kineto.write(tmp_path / "latest" / "a.json")

    with open_source("latest") as files:
        assert files.summary.session is None
    assert orch.Client().session("latest").id == ID


def test_a_path_object_is_never_an_id():
    with pytest.raises(orch.InputError, match="'latest' does not exist"):
        orch.analyze(Path("latest"))


def test_a_session_is_analysed_again_by_its_id(folder):
    by_id, by_folder = orch.analyze(ID), orch.analyze(folder)

    assert (by_id.session, by_id.findings) == (by_folder.session, by_folder.findings)


def test_stacks_download_only_the_samples_of_the_chosen_ranks(monkeypatch):
    keys, read = [], orch.Session.read
    monkeypatch.setattr(orch.Session, "read", lambda self, key: keys.append(key) or read(self, key))

    assert orch.load_stacks("latest", ranks=[1]).collapsed()
    assert {layout.rank_of(key) for key in keys} == {1}
    assert not any("pt.trace" in key for key in keys)


def test_a_session_cannot_be_mixed_with_files(folder):
    with pytest.raises(orch.InputError, match="one session, or only files"):
        orch.load_stacks(orch.Client().session(), folder)

"""Listing, fetching and deleting stored sessions."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import orch as sdk
from orch.sdk.connection import RemoteSessions
from orch.sessions.publish import publish, put_files
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import RankSummary, Summary
from orch_storage import layout, leases, watching
from orch_storage.archive import Archive
from orch_storage.manifest import Manifest
from orch_storage.store import Store
from tests.support.processes import orch, orch_json


@pytest.fixture
def local(tmp_path):
    return Archive(Store(str(tmp_path / "store")))


@pytest.fixture(params=["local", "s3"])
def archive(request, local):
    if request.param == "local":
        return local
    return Archive(Store(request.getfixturevalue("s3").new_store()))


def manifest_of(job, days_old, scope="team"):
    made = datetime.now(UTC) - timedelta(days=days_old)
    made_ns = int(made.timestamp() * 1e9)
    return Manifest(id=layout.new_session_id(made), scope=scope, job=job, created_ns=made_ns)


def stored(archive, job="train", days_old=0, scope="team", **fields):
    manifest = manifest_of(job, days_old, scope).model_copy(update=fields)
    put_files(archive, manifest, {f"{layout.rank_folder(r)}/raw": b"%d" % r for r in range(4)})
    findings = [Finding(cause="gc", cost_ms=3, ranks=[1], title="Rank 1 collects garbage.")]
    ranks = [RankSummary(rank=rank) for rank in range(4)]
    publish(archive, manifest, Summary(findings=findings, ranks=ranks))
    return manifest.id


def client_of(archive):
    return sdk.Client(store=archive.store.url)


def ids(sessions):
    return [session.id for session in sessions]


def test_the_newest_20_of_2000_take_20_reads(local, monkeypatch):
    manifests = [manifest_of(f"job-{age % 7}", age) for age in range(2000)]
    for manifest in manifests:
        local.save(manifest)
    reads, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda self, key: reads.append(key) or read(self, key))
    assert ids(client_of(local).sessions()) == ids(manifests[:20])
    assert len(reads) == 20


def test_latest_passes_over_a_session_that_is_still_being_written(local):
    whole = stored(local, days_old=1)
    local.put(manifest_of("train", 0), "rank-00000/raw", b"")
    assert client_of(local).session("latest").id == whole


@pytest.mark.parametrize(
    ("rules", "gone"),
    [
        ({"keep": 1}, ["a10", "b20", "a40"]),
        ({"older_than_s": 15 * 86_400}, ["b20", "a40", "other50"]),
        ({"older_than_s": 15 * 86_400, "keep": 2}, ["a40"]),
        ({"keep": 0, "job": "b"}, ["b2", "b20"]),
    ],
)
def test_prune_goes_by_age_and_by_each_jobs_count(local, rules, gone):
    ages = [("a", 1), ("b", 2), ("a", 10), ("b", 20), ("a", 40)]
    made = {f"{job}{days}": stored(local, job, days) for job, days in ages}
    made["other50"] = stored(local, "a", 50, scope="other")
    client = client_of(local)
    assert ids(client.prune(**rules)) == [made[name] for name in gone]
    assert ids(client.sessions()) == [made[name] for name in made if name not in gone]


def test_prune_has_a_dry_run_and_spares_a_running_session(archive):
    old, running = stored(archive, days_old=9), manifest_of("train", 30)
    running.state = "running"
    archive.save(running)
    leases.hold(archive.store, running.prefix, "a controller")
    client, env = client_of(archive), {"ORCH_STORE": archive.store.url}
    dry = orch("prune", "--older-than", "1w", "--dry-run", env=env).stdout
    assert dry == f"{old}  train\nWould delete 1 session.\n"
    assert ids(client.sessions()) == [old, running.id]
    assert [gone["id"] for gone in orch_json("prune", "--keep", 0, env=env)["sessions"]] == [old]
    assert archive.store.names("team/train") == [running.id]


@pytest.mark.parametrize(
    "fields",
    [{"kind": "analysis", "incident": "gone"}, {"kind": "hang"}, {"incident": "gone"}],
    ids=["crash reports", "hang checks", "automatic captures"],
)
def test_newer_sessions_of_another_kind_do_not_displace_a_profile(local, fields):
    profile = stored(local, days_old=9)
    others = [stored(local, days_old=days, **fields) for days in range(4)]

    assert ids(client_of(local).prune(keep=3)) == others[3:]
    assert ids(client_of(local).sessions()) == [*others[:3], profile]


def test_failed_attempts_do_not_displace_a_profile(local):
    stored(local, days_old=9)
    local.save(manifest_of("train", 0).model_copy(update={"state": "failed"}))

    assert client_of(local).prune(keep=1) == []


@pytest.mark.parametrize("rules", [{"keep": 0}, {"older_than_s": 60}])
def test_an_open_incidents_report_is_never_pruned(local, rules):
    reports, opened = {}, datetime.now(UTC) - timedelta(days=9)
    for closed in (None, opened):
        name = layout.new_session_id(opened)
        reports[closed] = stored(local, days_old=9, kind="analysis", incident=name)
        incident = watching.StoredIncident(
            id=name,
            job="train",
            scope="team",
            run="run",
            kind="crash",
            since_step=1,
            seen_step=1,
            first_finding=Finding(cause="crash", cost_ms=None, ranks=[0], title="It crashed."),
            session=reports[closed],
            opened=opened,
            closed=closed,
        )
        watching.save_incident(local.store, incident)

    assert ids(client_of(local).prune(**rules)) == [reports[opened]]


def test_histories_are_pruned_without_any_session(local):
    kept = stored(local, days_old=9)

    said = orch("prune", "--keep", 0, "--only", "histories", "--store", local.store.url).stdout

    assert (said, ids(client_of(local).sessions())) == ("Deleted 0 records.\n", [kept])


def left_running(archive, job, **fields):
    manifest = manifest_of(job, 1).model_copy(update={"state": "running", **fields})
    archive.save(manifest)
    leases.hold(archive.store, manifest.prefix, "a controller")
    return manifest.id


def test_a_bare_stop_means_the_capture_that_runs_and_never_a_later_crash(archive):
    client = client_of(archive)
    stored(archive, "other", kind="analysis", incident="crash")
    with pytest.raises(sdk.InputError, match="No session is running"):
        client.current_session()

    ended = stored(archive, days_old=0.5)
    assert client.current_session().id == ended

    scheduled = left_running(archive, "other", schedule="hourly")
    assert client.current_session().id == scheduled

    by_hand = left_running(archive, "train")
    assert client.current_session().id == by_hand

    left_running(archive, "third")
    said = orch("stop", "--store", archive.store.url, status=2).stderr
    assert "Several sessions are running" in said and by_hand in said


@pytest.mark.parametrize("rules", [{}, {"keep": -1}, {"older_than_s": float("nan")}])
def test_prune_needs_a_sound_rule(local, rules):
    kept = stored(local)
    with pytest.raises(sdk.InputError):
        client_of(local).prune(**rules)
    assert ids(client_of(local).sessions()) == [kept]


def test_delete_finds_every_name_before_it_deletes_any(local, tmp_path):
    older, newer = stored(local, days_old=1), stored(local)
    options = {"env": {"ORCH_STORE": local.store.url}, "cwd": tmp_path}
    orch("download", newer, **options)
    assert "No session '1999'" in orch("delete", "latest", "1999", status=2, **options).stderr
    orch("delete", "latest", newer, **options)
    assert ids(client_of(local).sessions()) == [older]


def test_open_hands_the_report_to_the_browser(archive, tmp_path):
    stored(archive)
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o700)
    env = {"ORCH_STORE": archive.store.url, "BROWSER": str(browser), "TMPDIR": str(tmp_path)}
    path = Path(orch_json("open", env=env)["path"])
    assert (tmp_path / "opened").read_text().strip() == path.as_uri()
    assert "<h1>Rank 1 collects garbage.</h1>" in path.read_text()


def test_a_download_can_be_added_to_and_repaired(archive, tmp_path):
    stored(archive)
    session, folder = client_of(archive).session(), tmp_path / "copy"
    session.download(folder, "1")
    (folder / "rank-00001" / "raw").write_bytes(b"damaged")
    session.download(folder, "3-999999999")
    copy = sdk.Client().session(folder)
    raw = {key: copy.read(key) for key in copy.files if key.startswith("rank-")}
    assert raw == {"rank-00001/raw": b"1", "rank-00003/raw": b"3"}
    assert copy.summary == session.summary


def test_a_download_refuses_absent_ranks_and_another_sessions_folder(local, tmp_path):
    client, folder = client_of(local), tmp_path / "copy"
    older, newer = (client.session(stored(local, days_old=days)) for days in (1, 0))
    with pytest.raises(sdk.InputError, match=r"no files of rank 7\. Choose from 0-3"):
        older.download(folder, [0, 7])
    assert not folder.exists()
    older.download(folder)
    with pytest.raises(sdk.InputError, match="another folder"):
        newer.download(folder)
    assert sdk.Client().session(folder).id == older.id


def test_a_file_that_was_merged_again_is_not_taken_for_corrupt(local):
    stored(local)
    session, manifest = client_of(local).session(), local.find("latest")
    publish(local, manifest, Summary(warnings=["merged again"]))
    assert session.summary.warnings == ["merged again"]
    local.put(manifest, layout.REPORT, b"damaged")
    with pytest.raises(sdk.OrchError, match="corrupt"):
        session.read(layout.REPORT)


def test_a_folder_on_the_controllers_machine_gives_no_link(local):
    stored(local)
    manifest = local.find("latest")

    def link_from(folder):
        def ask(method, path, *_, **options):
            return {"url": folder if path == "/store" else f"file://{folder}/report.html"}

        return RemoteSessions(SimpleNamespace(ask=ask)).link(manifest, manifest.artifacts[0], 60)

    assert link_from(local.store.url).startswith("file://")
    with pytest.raises(sdk.InputError, match="orch download"):
        link_from(f"{local.store.url}-elsewhere")


def test_show_prints_markdown(local):
    stored(local)
    text = orch("show", "--markdown", "--store", local.store.url).stdout
    assert text.startswith("### Rank 1 collects garbage.\n\n- **Cost:** 3.00 ms a step.")

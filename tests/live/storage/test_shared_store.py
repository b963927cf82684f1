"""A bucket that many jobs share: lookups, the least policy, links, and damage."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import boto3
import pytest

import orch
from orch.sessions.publish import new_manifest
from orch_storage import layout, leases
from orch_storage import s3 as s3_module
from orch_storage.archive import Archive
from orch_storage.store import Store
from orch_workers.checkup import check_store
from tests.support.processes import orch as run_orch

ROOT = Path(__file__).parents[3]
FIXTURE = ROOT / "tests" / "fixtures" / "session-v1"
START_NS = 1_750_000_000 * 10**9


def store_unindexed(store, job, number):
    manifest = new_manifest("analysis", "team", job, START_NS + number * 10**9)
    manifest.state = "complete"
    store.write(f"{manifest.prefix}/{layout.MANIFEST}", manifest.model_dump_json().encode())
    return manifest.id


@pytest.fixture
def requests(s3):
    """Counts what is sent to the S3 server."""
    sent, events = [], s3_module.filesystem().s3.meta.events

    def count(request, **_):
        sent.append(request.url)

    events.register("before-send.s3", count)
    yield sent
    events.unregister("before-send.s3", count)


def test_lookups_take_as_many_requests_in_a_large_store_as_in_a_small_one(s3, requests):
    counts = []
    for jobs in (25, 250):
        archive = Archive(Store(s3.new_store()))
        ids = [store_unindexed(archive.store, f"job-{n}", n) for n in range(jobs)]
        assert archive.find(ids[3]).job == "job-3"
        requests.clear()

        assert archive.find(ids[7]).job == archive.find(ids[7][:-3]).job == "job-7"
        assert [manifest.id for manifest in archive.search(limit=20)] == ids[:-21:-1]
        counts.append(len(requests))

    assert counts[0] == counts[1] < 35


def test_a_session_that_is_copied_in_or_deleted_by_hand_is_noticed(s3, requests):
    archive = Archive(Store(s3.new_store()))
    ids = [store_unindexed(archive.store, f"job-{n}", n) for n in range(10)]
    archive.index.scan()
    of_old_job = store_unindexed(archive.store, "job-0", 20)
    archive.store.delete_folder(f"team/job-8/{ids[8]}")

    assert [m.id for m in archive.search(limit=2)] == [ids[9], ids[7]]
    assert archive.find(of_old_job).job == "job-0"
    requests.clear()
    assert archive.find(of_old_job).job == "job-0"
    assert len(requests) <= 3


@pytest.fixture
def limited(s3, monkeypatch):
    """Gives this process temporary credentials with the published policy, less some rights."""
    if not s3.is_minio:
        pytest.skip("only MinIO enforces a policy")
    url = f"{s3.new_store()}/orch"

    def limit(*withheld, denied_folder=None):
        text = (ROOT / "docs" / "iam-policy.json").read_text()
        policy = json.loads(text.replace("BUCKET", urlsplit(url).netloc).replace("PREFIX", "orch"))
        for statement in policy["Statement"]:
            statement["Action"] = [a for a in statement["Action"] if a not in withheld]
        policy["Statement"] = [one for one in policy["Statement"] if one["Action"]]
        if denied_folder:
            condition = {"StringLike": {"s3:prefix": [f"orch/{denied_folder}*"]}}
            policy["Statement"].append(
                policy["Statement"][0] | {"Effect": "Deny", "Condition": condition}
            )
        role = {"RoleArn": "arn:aws:iam::000000000000:role/orch", "RoleSessionName": "test"}
        sts = boto3.session.Session().client("sts", endpoint_url=s3.endpoint)
        given = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", given["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", given["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", given["SessionToken"])
        return Store(url)

    limit.url = url
    return limit


def test_the_published_policy_is_enough(limited):
    store = limited()

    saved = orch.analyze(*FIXTURE.glob("rank-*/*.trace.json.gz"), save=True, store=store.url)
    store.write("large", bytes(110 << 20))

    assert check_store(store.url)[0] == "ok"
    [session] = orch.Client(store=store.url).sessions()
    assert session.summary.session.id == saved.session.id
    session.delete()
    assert orch.Client(store=store.url).sessions() == []


@pytest.mark.parametrize(
    "right", ["s3:PutObject", "s3:GetObject", "s3:ListBucket", "s3:DeleteObject"]
)
def test_doctor_names_each_right_that_is_missing(limited, right):
    status, _, fix = check_store(limited(right).url)

    assert status == "failed" and right in fix


def test_with_no_right_to_delete_a_lease_still_ends(limited, requests):
    store = limited("s3:DeleteObject")
    leases.hold(store, "team/job/20260101-000000-000abcd", "controller")

    leases.drop(store, "20260101-000000-000abcd")

    assert leases.held(store) == []


def test_one_folder_that_may_not_be_read_hides_no_other(limited, caplog):
    ids = [store_unindexed(Store(limited.url), job, 1) for job in ("open", "secret")]

    found = Archive(limited(denied_folder="team/secret")).search(limit=20)

    assert [manifest.id for manifest in found] == ids[:1]
    assert "team/secret may not be read" in caplog.text


def test_a_link_takes_aws_region_and_says_when_its_credentials_end_it(limited, monkeypatch):
    orch.analyze(*FIXTURE.glob("rank-*/*.trace.json.gz"), save=True, store=limited().url)
    monkeypatch.setenv(
        "AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    )
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")

    done = run_orch("link", "--store", limited.url, "--expires", "7d")

    query = dict(parse_qsl(urlsplit(done.stdout.strip()).query))
    assert "/eu-west-3/" in query["X-Amz-Credential"] and int(query["X-Amz-Expires"]) <= 3600
    assert "with the credentials that signed it" in done.stderr


@pytest.fixture
def stored(tmp_path):
    manifest = json.loads((FIXTURE / layout.MANIFEST).read_text())
    return shutil.copytree(FIXTURE, tmp_path.joinpath(*map(manifest.get, ("scope", "job", "id"))))


def test_a_session_with_a_cut_manifest_is_listed_and_can_be_deleted(tmp_path, stored):
    (stored / layout.MANIFEST).write_text('{"schema_version": 1, "id')
    client = orch.Client(store=tmp_path)

    [session] = client.sessions()
    assert (session.id, session.status) == (stored.name, "failed")
    with pytest.raises(orch.OrchError, match="is damaged"):
        _ = client.session(stored.name).summary
    client.session(stored.name).delete()

    assert not stored.exists()


def test_a_session_whose_folder_was_renamed_opens_and_is_deleted_where_it_is(tmp_path, stored):
    moved = stored.parent.rename(stored.parent.with_name("renamed")) / stored.name
    session = orch.Client(store=tmp_path).session(stored.name)

    assert session.summary.findings
    session.delete()

    assert not moved.exists()

"""One scenario for each kind of store."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import botocore.client
import httpx
import pytest

from orch_storage import layout, leases
from orch_storage.errors import ForbiddenError, NotFoundError, StoreError
from orch_storage.store import Store
from orch_workers import checkup
from tests.support.clouds import cloud
from tests.support.processes import free_port, orch
from tests.support.s3 import S3Server


@pytest.fixture(params=["folder", "s3", "memory", "gcs", "azure"])
def store(request, tmp_path):
    if request.param in ("gcs", "azure"):
        with cloud(request.param) as server:
            yield Store(server.url)
    elif request.param == "s3":
        yield Store(request.getfixturevalue("s3").new_store() + "/some/prefix/")
    else:
        is_folder = request.param == "folder"
        yield Store(str(tmp_path / "new [dir]") if is_folder else f"memory:/{tmp_path}")


@pytest.fixture(params=["gcs", "azure"])
def server(request):
    with cloud(request.param) as running:
        yield running


def test_what_is_written_is_read_listed_and_deleted(store, tmp_path):
    (tmp_path / "source").write_bytes(b"large")
    store.check()
    store.write("a/b/one.json", b"small")
    store.upload("a/c/two.gz", tmp_path / "source")
    store.download("a/c/two.gz", tmp_path / "copy", 5)

    assert pickle.loads(pickle.dumps(store)).read("a/b/one.json") == b"small"
    assert (tmp_path / "copy").read_bytes() == b"large"
    assert (store.names(""), store.names("a"), store.names("absent")) == (["a"], ["b", "c"], [])

    store.delete_folder("a", last="b/one.json")
    with pytest.raises(NotFoundError):
        store.read("a/b/one.json")


def test_keys_come_in_order_and_odd_names_and_empty_files_are_kept(store):
    odd = layout.segment("a job/#1?")
    for key, data in {"index/2b": b"", "index/2a": b"x", "index/1": b"", f"{odd}/f": b"y"}.items():
        store.write(key, data)

    assert list(store.keys("index", "2")) == ["2a", "2b"]
    assert list(store.keys("absent", "")) == []
    assert store.names("index", with_empty=False) == ["2a"]
    assert (store.read("index/1"), store.read(f"{odd}/f"), store.names(odd)) == (b"", b"y", ["f"])
    store.delete("absent")
    store.delete_folder("absent")


def test_a_listing_shows_what_another_process_wrote_or_deleted(server):
    store = Store(server.url)
    store.write("open/one", b"1")
    assert store.names("open") == list(store.keys("open", "")) == ["one"]

    server.objects["some/prefix/open/two"] = server.objects.pop("some/prefix/open/one")

    assert store.names("open") == list(store.keys("open", "")) == ["two"]
    assert store.read("open/two") == b"1"


def test_a_refusal_is_told_from_an_outage_and_from_a_missing_file(server, tmp_path):
    store = Store(server.url)
    store.write("a/b", b"1")
    server.forbidden = {"GET", "HEAD", "PUT", "POST", "DELETE"}

    for use in (
        lambda: store.write("a/c", b""),
        lambda: store.upload("a/c", Path(__file__)),
        lambda: store.read("a/b"),
        lambda: store.download("a/b", tmp_path / "copy", 1),
        lambda: store.names("a"),
        lambda: list(store.keys("a", "")),
        lambda: store.delete("a/b"),
    ):
        with pytest.raises(ForbiddenError):
            use()


def test_a_lease_is_dropped_with_no_right_to_delete(server):
    store = Store(server.url)
    leases.hold(store, "scope/job/id", "a controller")
    server.forbidden = {"DELETE"}

    leases.drop(store, "id")

    assert leases.held(store) == []
    assert "right to" in checkup.check_store(server.url)[2]


@pytest.mark.parametrize("probe", [None, "the controller's"])
def test_nodes_that_check_gcs_at_once_write_no_name_twice(probe):
    with cloud("gcs") as server, ThreadPoolExecutor(8) as nodes:
        Store(server.url).write("the controller's", b"")

        found = list(nodes.map(lambda _: checkup.check_store(server.url, probe)[0], range(8)))

    assert (found, server.throttled, len(server.objects)) == (["ok"] * 8, [], 1)


@pytest.mark.parametrize("configured", [None, "us-west-2"])
def test_a_link_opens_whatever_region_is_set(tmp_path, monkeypatch, configured):
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-north-1")
    with S3Server(tmp_path) as server:
        if not server.is_minio:
            pytest.skip("moto's server takes any signature")
        server.env["AWS_DEFAULT_REGION"] = "eu-north-1"
        for name, text in server.env.items():
            monkeypatch.setenv(name, text)
        store = Store(server.new_store())
        store.write("report.html", b"<p>")
        monkeypatch.delenv("AWS_DEFAULT_REGION")
        if configured:
            monkeypatch.setenv("AWS_REGION", configured)

        assert httpx.get(store.link("report.html", 60), trust_env=False).content == b"<p>"


def test_at_aws_a_link_names_the_buckets_region_even_if_orch_may_not_ask_for_it(monkeypatch):
    def refuse(client, operation, _):
        metadata = {"HTTPHeaders": {"x-amz-bucket-region": "eu-south-1"}}
        raise client.exceptions.ClientError({"ResponseMetadata": metadata}, operation)

    # Every request of botocore's goes through this method, so none is sent.
    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", refuse)
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")

    link = urlsplit(Store("s3://profiles").link("report.html", 60))

    assert link.hostname == "profiles.s3.eu-south-1.amazonaws.com"
    assert "%2Feu-south-1%2Fs3%2F" in link.query


def test_the_bundled_minio_gives_no_dead_link(s3, monkeypatch):
    monkeypatch.setenv("ORCH_PRIVATE_STORE", "true")

    with pytest.raises(StoreError, match=r"bundled MinIO.*`orch open`"):
        Store(s3.new_store()).link("report.html", 60)


def test_a_bucket_is_made_on_ones_own_server_and_links_carry_a_content_type(s3):
    store = Store("s3://not-made-yet")
    store.check()
    store.write("report.html", b"<p>")

    response = httpx.get(store.link("report.html", 60), trust_env=False)

    assert (response.content, response.headers["content-type"]) == (
        b"<p>",
        "text/html; charset=utf-8",
    )


def test_a_store_follows_the_aws_settings_of_its_time(s3, monkeypatch):
    url = s3.new_store()
    Store(url).check()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "not a url")

    with pytest.raises(StoreError, match="not a url"):
        Store(url).check()


def test_a_folder_that_cannot_be_written_is_explained(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(StoreError, match=r"Cannot write to the store .*Check ORCH_STORE"):
        Store(str(tmp_path / "file" / "store")).check()


def test_an_unknown_scheme_is_explained():
    with pytest.raises(StoreError, match="Cannot open the store nonsense://x"):
        Store("nonsense://x")


@pytest.mark.parametrize("fault", ["refused", "silent", "wrong key"])
def test_a_bad_store_is_found_before_the_job_is_looked_for(s3, fault):
    if fault == "wrong key" and not s3.is_minio:
        pytest.skip("moto's server takes any key")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if fault == "silent" else free_port()
        broken = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        broken = {"AWS_SECRET_ACCESS_KEY": "wrong"} if fault == "wrong key" else broken

        done = orch("profile", "--job", "any", "--store", s3.new_store(), env=broken, status=1)

    assert "Cannot write to the store s3://" in done.stderr

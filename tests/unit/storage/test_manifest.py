import json
import pickle

import pytest

from orch_storage.errors import StoreError
from orch_storage.manifest import parse_manifest

VALID = {
    "schema_version": 1,
    "id": "20260101-000000-000abcd",
    "scope": "s",
    "job": "j",
    "created_ns": 1,
}


def test_a_field_from_a_later_release_is_passed_over():
    assert parse_manifest(json.dumps(VALID | {"later": 1}).encode(), "here").job == "j"


def test_a_newer_format_says_to_upgrade():
    with pytest.raises(StoreError, match=r"here has format version 2.*Upgrade"):
        parse_manifest(b'{"schema_version": 2}', "here")


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b'{"schema_version": "1"}', b"\xff"])
def test_a_damaged_manifest_is_explained(data):
    with pytest.raises(StoreError, match="here is damaged"):
        parse_manifest(data, "here")


@pytest.mark.parametrize("key", ["../outside", "/etc/passwd", "a/../../b", ""])
def test_an_artifact_cannot_point_outside_its_session(key):
    document = VALID | {"artifacts": [{"key": key, "size": 0, "sha256": ""}]}

    with pytest.raises(StoreError, match="damaged"):
        parse_manifest(json.dumps(document).encode(), "here")


def test_a_pickled_manifest_keeps_its_files_and_the_folder_it_was_found_in():
    document = VALID | {"artifacts": [{"key": "a", "size": 1, "sha256": "0"}]}
    manifest = parse_manifest(json.dumps(document).encode(), "here").found_at("s/renamed/id")

    copy = pickle.loads(pickle.dumps(manifest))

    assert (copy, copy.prefix) == (manifest, "s/renamed/id")

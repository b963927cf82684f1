"""What is particular to S3. Credentials and the endpoint come from the standard AWS settings."""

import contextlib
import functools
import os
from typing import Any

from orch_storage.errors import StoreError

MAX_LINK_S = 7 * 86_400

_CONFIG: dict[str, Any] = {
    "connect_timeout": 3,
    "read_timeout": 10,
    "retries": {"total_max_attempts": 2},
    "signature_version": "s3v4",
    # Older S3-compatible servers reject the checksums that botocore now adds by default.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


def filesystem() -> Any:
    """fsspec's own cache would go on using the first endpoint and keys that it saw."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _filesystem(os.getpid(), settings)


@functools.lru_cache(maxsize=4)
def _filesystem(pid: int, settings: frozenset[tuple[str, str]]) -> Any:
    """The arguments only key the cache. s3fs hangs if a forked child uses its parent's."""
    import fsspec

    return fsspec.filesystem(
        "s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=_CONFIG
    )


def create_bucket(bucket: str) -> None:
    """Only on a server of the user's own: at AWS, a typo would claim a global name."""
    client = _client()
    if client.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        raise StoreError(f"The bucket {bucket!r} does not exist. Create it, or fix ORCH_STORE.")
    # Several processes may find it missing at once.
    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=bucket)


def presign(bucket: str, key: str, expires_s: int) -> str:
    target = {"Bucket": bucket, "Key": key}
    return str(_client().generate_presigned_url("get_object", target, ExpiresIn=expires_s))


def _client() -> Any:
    import boto3
    from botocore.config import Config

    return boto3.session.Session().client("s3", config=Config(**_CONFIG))

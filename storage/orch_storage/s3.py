"""What only S3 stores have: their clients, the making of a bucket, and signed links."""

import contextlib
import functools
import os
import time
from typing import Any

import fsspec

from orch_storage.errors import StoreError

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
    """Return a file system for the current AWS settings. fsspec's own cache ignores a change."""
    return _cached_filesystem(os.getpid(), _settings())


def _settings() -> frozenset[tuple[str, str]]:
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))


@functools.lru_cache(maxsize=4)
def _cached_filesystem(pid: int, settings: frozenset[tuple[str, str]]) -> Any:
    # The arguments only key the cache. s3fs hangs if a forked child uses its parent's instance.
    return fsspec.filesystem(
        "s3",
        skip_instance_cache=True,
        use_listings_cache=False,
        config_kwargs=_CONFIG,
        client_kwargs=_region(),
    )


def create_bucket(bucket: str) -> None:
    """Create the bucket, except at AWS, where a typo would claim a global name."""
    client = _client()
    if _is_aws(client):
        raise StoreError(f"The bucket {bucket!r} does not exist. Create it, or fix ORCH_STORE.")
    # Several processes may find it missing at once.
    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=bucket)


def sign(bucket: str, key: str, expires_s: int) -> str:
    """Return a link to an object that needs no credentials."""
    client = _signer(bucket, os.getpid(), _settings())
    # botocore has no public name for when temporary credentials end.
    if credentials := client._get_credentials():
        credentials.get_frozen_credentials()  # Renews them if they are due.
    if ends := getattr(credentials, "_expiry_time", None):
        expires_s = max(min(expires_s, int(ends.timestamp() - time.time())), 1)
    target = {"Bucket": bucket, "Key": key}
    return str(client.generate_presigned_url("get_object", target, expires_s))


@functools.lru_cache(maxsize=4)
def _signer(bucket: str, pid: int, settings: frozenset[tuple[str, str]]) -> Any:
    """Return a client for the bucket's own region. The last two arguments only key the cache.

    A request that is signed for another region is redirected and sent again, but a link is refused.
    """
    asking = _client()
    # At AWS, botocore would sign for the global host, which some regions do not answer on.
    host = {"s3": {"addressing_style": "virtual"}} if _is_aws(asking) else {}
    return _client(_region_of(asking, bucket), **host)


def _region_of(client: Any, bucket: str) -> str | None:
    """Return the region that the server names for a bucket, as it does even when it refuses."""
    try:
        answer = client.head_bucket(Bucket=bucket)
    except client.exceptions.ClientError as refusal:
        answer = refusal.response
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _is_aws(client: Any) -> bool:
    return bool(client.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")))


def _client(region: str | None = None, **config: Any) -> Any:
    import boto3
    from botocore.config import Config

    where = {"region_name": region} if region else _region()
    return boto3.session.Session().client("s3", config=Config(**_CONFIG, **config), **where)


def _region() -> dict[str, str]:
    """Return the region. botocore ignores AWS_REGION, which is all that many users set."""
    region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
    return {"region_name": region} if region else {}

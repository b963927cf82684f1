"""Reads and writes under one fsspec URL. Every call has a deadline, and every write is atomic.

For S3, the credentials and the endpoint come from the standard AWS settings.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from orch_storage import layout, s3
from orch_storage.errors import ForbiddenError, NotFoundError, StoreError
from orch_storage.files import whole_file

MAX_LINK_S = 7 * 86_400

# The chart sets this for its bundled MinIO.
_PRIVATE_VARIABLE = "ORCH_PRIVATE_STORE"
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "abfs": "azure", "abfss": "azure", "az": "azure"}
_TIMEOUT_S = 12
_SLOWEST_BYTES_PER_S = 1 << 20


class Store:
    def __init__(self, url: str) -> None:
        self.url = absolute_url(url)
        self._is_s3 = self.url.startswith(("s3://", "s3a://"))
        self.is_local = "://" not in self.url
        with self._explained("open"):
            if self.is_local:
                self._fs, self._root = fsspec.filesystem("file"), self.url
            elif self._is_s3:
                self._fs, self._root = s3.filesystem(), self.url.partition("://")[2]
            else:
                # gcsfs and adlfs would never see what other processes write.
                self._fs, root = fsspec.core.url_to_fs(self.url, use_listings_cache=False)
                self._root = root.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url,)

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    def check(self) -> None:
        """Raise StoreError unless the store takes writes. A missing bucket may be created."""
        # One key, or they would pile up where there is no right to delete. GCS, however, takes
        # one write a second to a key, and every node may check at once.
        name = "write" if self._is_s3 or self.is_local else secrets.token_hex(8)
        probe = f"{layout.PROBES}/{name}"
        try:
            self.write(probe, b"")
        except NotFoundError:
            if not self._is_s3:
                raise
            with self._explained("make the bucket of"):
                s3.create_bucket(self._root.partition("/")[0])
            self.write(probe, b"")
        # Sessions need no right to delete.
        with contextlib.suppress(StoreError):
            self.delete(probe)

    def write(self, key: str, data: bytes) -> None:
        with self._explained("write to", key):
            if self.is_local:
                with self._local_file(key) as part:
                    part.write_bytes(data)
            else:
                self._fs.pipe_file(self._path(key), data, **self._put_options(key, len(data)))

    def upload(self, key: str, source: Path) -> None:
        with self._explained("write to", key):
            if self.is_local:
                with self._local_file(key) as part:
                    shutil.copyfile(source, part)
            else:
                options = self._put_options(key, source.stat().st_size)
                self._fs.put_file(str(source), self._path(key), **options)

    def read(self, key: str, size: int = 0) -> bytes:
        """Return a file's content. The deadline allows time for `size` bytes."""
        with self._explained("read from", key):
            options = self._deadline(size) | self._in_one_request(size)
            return bytes(self._fs.cat_file(self._path(key), **options))

    def download(self, key: str, target: Path, size: int) -> None:
        with self._explained("read from", key):
            self._fs.get_file(self._path(key), str(target), **self._deadline(size))

    def names(self, folder: str, *, with_empty: bool = True) -> list[str]:
        """Return the names in a folder, less hidden ones, or none if it does not exist."""
        try:
            with self._explained("list", folder):
                found = self._fs.ls(self._path(folder), detail=True, **self._deadline())
        except NotFoundError:
            return []
        own_path = self._path(folder)
        paths = (entry["name"] for entry in found if with_empty or entry["size"])
        names = (path.rstrip("/").rpartition("/")[2] for path in paths if path != own_path)
        return sorted(name for name in names if not name.startswith("."))

    def keys(self, folder: str, start: str) -> Iterator[str]:
        """Yield, in order, the keys under a folder that begin with `start`. S3 is read lazily."""
        root = f"{self._path(folder)}/"
        if not self._is_s3:
            with self._explained("list", folder):
                paths = sorted(self._fs.find(root, **self._deadline()))
            yield from (path.removeprefix(root) for path in paths if path.startswith(root + start))
            return
        bucket, _, prefix = root.partition("/")
        request = {"Bucket": bucket, "Prefix": prefix + start, **self._deadline()}
        while True:
            with self._explained("list", folder):
                page = self._fs.call_s3("list_objects_v2", **request)
            yield from (entry["Key"].removeprefix(prefix) for entry in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError), self._explained("delete from", key):
            self._fs.rm_file(self._path(key), **self._deadline())

    def delete_folder(self, folder: str, *, last: str = "") -> None:
        """Delete the files one by one, ending with `last`. Older S3 servers reject bulk deletes."""
        with self._explained("list", folder):
            paths = self._fs.find(self._path(folder), **self._deadline())
        for path in sorted(paths, key=lambda path: path == self._path(f"{folder}/{last}")):
            self.delete(path.removeprefix(f"{self._root}/"))
        if self.is_local:
            shutil.rmtree(self._path(folder), ignore_errors=True)

    def link(self, key: str, expires_s: int) -> str:
        """Return a URL that a browser opens without credentials. It ends when the signer's do."""
        if self.is_local:
            return Path(self._path(key)).as_uri()
        if not self._is_s3:
            raise StoreError(f"Only S3 stores give links. Download the session from {self.url}.")
        if os.environ.get(_PRIVATE_VARIABLE):
            raise StoreError(
                "Only orch's own pods reach the bundled MinIO, so a link to it would not open. Use "
                "`orch open` or the live page, or set the chart's store.url to a bucket."
            )
        bucket, _, object_key = self._path(key).partition("/")
        with self._explained("sign a link to", key):
            return s3.sign(bucket, object_key, expires_s)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _local_file(self, key: str) -> contextlib.AbstractContextManager[Path]:
        path = Path(self._path(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        return whole_file(path)

    def _deadline(self, size: int = 0) -> dict[str, Any]:
        """Return a call's timeout. Against a frozen server, s3fs's own never fires."""
        if not self._fs.async_impl:
            return {}
        return {"timeout": _TIMEOUT_S + size / _SLOWEST_BYTES_PER_S}

    def _in_one_request(self, size: int) -> dict[str, Any]:
        """Return the option that keeps s3fs from first asking for a small file's size."""
        is_small = self._is_s3 and size <= self._fs.default_block_size
        return {"max_concurrency": 1} if is_small else {}

    def _put_options(self, key: str, size: int) -> dict[str, Any]:
        content_type = {"ContentType": layout.content_type(key)} if self._is_s3 else {}
        return self._deadline(size) | content_type

    @contextlib.contextmanager
    def _explained(self, action: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            if action == "write to" and self.is_local:
                raise self._failure(action, error) from error
            raise NotFoundError(f"{self.url_of(key)} does not exist.") from error
        # Each fsspec backend has errors of its own, and botocore's are not OSErrors.
        except Exception as error:
            raise self._failure(action, error) from error

    def _failure(self, action: str, error: Exception) -> StoreError:
        cause = str(error).rstrip(".") or "no answer in time"
        settings = "ORCH_STORE and the AWS_* variables" if self._is_s3 else "ORCH_STORE"
        advice = f"Check {settings}"
        if isinstance(error, ImportError) and (extra := _EXTRAS.get(self.url.partition(":")[0])):
            advice = f"Run `pip install 'orch-profiler[{extra}]'`"
        kind = ForbiddenError if _is_refusal(error) else StoreError
        return kind(f"Cannot {action} the store {self.url}: {cause}. {advice}.")


def _is_refusal(error: Exception) -> bool:
    """Return whether the store answered 403, which s3fs, adlfs and gcsfs each raise differently."""
    return (
        isinstance(error, PermissionError)
        or getattr(error, "status_code", None) == 403
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
    )


def absolute_url(url: str) -> str:
    """Make a local folder absolute, since workers have their own working folder and home."""
    url = url.removeprefix("file://")
    if "://" in url:
        return url if url.endswith("://") else url.rstrip("/")
    return str(Path(url).expanduser().absolute())

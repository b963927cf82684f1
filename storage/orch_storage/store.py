"""Reads and writes under one fsspec URL. Every call has a deadline, and every write is atomic."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec

from orch_storage import layout, s3
from orch_storage.errors import NotFoundError, StoreError

_TIMEOUT_S = 12
_SLOWEST_BYTES_PER_S = 1 << 20


class Store:
    def __init__(self, url: str) -> None:
        self.url = absolute_url(url)
        self._is_s3 = self.url.startswith(("s3://", "s3a://"))
        self._is_local = "://" not in self.url
        with self._explained("open"):
            if self._is_local:
                self._fs, self._root = fsspec.filesystem("file"), self.url
            elif self._is_s3:
                self._fs, self._root = s3.filesystem(), self.url.partition("://")[2]
            else:
                self._fs, root = fsspec.core.url_to_fs(self.url)
                self._root = root.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url,)

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    def check(self) -> None:
        """Proves that the store takes writes."""
        probe = f"{layout.PROBES}/{secrets.token_hex(8)}"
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
            if self._is_local:
                _replace(Path(self._path(key)), lambda part: part.write_bytes(data))
            else:
                self._fs.pipe_file(self._path(key), data, **self._put_options(key, len(data)))

    def upload(self, key: str, source: Path) -> None:
        with self._explained("write to", key):
            if self._is_local:
                _replace(Path(self._path(key)), lambda part: shutil.copyfile(source, part))
            else:
                options = self._put_options(key, source.stat().st_size)
                self._fs.put_file(str(source), self._path(key), **options)

    def read(self, key: str, size: int = 0) -> bytes:
        """`size` is how many bytes to allow time for."""
        with self._explained("read from", key):
            return bytes(self._fs.cat_file(self._path(key), **self._deadline(size)))

    def download(self, key: str, target: Path, size: int) -> None:
        with self._explained("read from", key):
            self._fs.get_file(self._path(key), str(target), **self._deadline(size))

    def names(self, folder: str) -> list[str]:
        """What a folder holds, less hidden entries. Empty if it does not exist."""
        try:
            with self._explained("list", folder):
                paths = self._fs.ls(self._path(folder), detail=False, **self._deadline())
        except NotFoundError:
            return []
        own_path = self._path(folder)
        names = (path.rstrip("/").rpartition("/")[2] for path in paths if path != own_path)
        return sorted(name for name in names if not name.startswith("."))

    def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError), self._explained("delete from", key):
            self._fs.rm_file(self._path(key), **self._deadline())

    def delete_folder(self, folder: str, *, last: str) -> None:
        """One file at a time, as older S3 servers reject bulk deletes, and `last` after all."""
        with self._explained("list", folder):
            paths = self._fs.find(self._path(folder), **self._deadline())
        for path in sorted(paths, key=lambda path: path == self._path(f"{folder}/{last}")):
            self.delete(path.removeprefix(f"{self._root}/"))
        if self._is_local:
            shutil.rmtree(self._path(folder), ignore_errors=True)

    def link(self, key: str, expires_s: int) -> str:
        """A URL that a browser opens without credentials."""
        if self._is_local:
            return Path(self._path(key)).as_uri()
        if not self._is_s3:
            raise StoreError(f"Only S3 stores give links. Download the session from {self.url}.")
        bucket, _, object_key = self._path(key).partition("/")
        with self._explained("sign a link to", key):
            return s3.presign(bucket, object_key, expires_s)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _deadline(self, size: int = 0) -> dict[str, Any]:
        """Against a frozen server, s3fs's own read timeout never fires."""
        if not self._fs.async_impl:
            return {}
        return {"timeout": _TIMEOUT_S + size / _SLOWEST_BYTES_PER_S}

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
            if action == "write to" and self._is_local:
                raise self._failure(action, error) from error
            raise NotFoundError(f"{self.url_of(key)} does not exist.") from error
        # Each fsspec backend has errors of its own, and botocore's are not OSErrors.
        except Exception as error:
            raise self._failure(action, error) from error

    def _failure(self, action: str, error: Exception) -> StoreError:
        cause = str(error).rstrip(".") or "no answer in time"
        settings = "ORCH_STORE and the AWS_* variables" if self._is_s3 else "ORCH_STORE"
        return StoreError(f"Cannot {action} the store {self.url}: {cause}. Check {settings}.")


def absolute_url(url: str) -> str:
    """Workers have their own working folder and home, so a folder is spelled out."""
    url = url.removeprefix("file://")
    if "://" in url:
        return url if url.endswith("://") else url.rstrip("/")
    return str(Path(url).expanduser().absolute())


def _replace(target: Path, write: Callable[[Path], object]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".{os.getpid()}-{secrets.token_hex(4)}.part")
    try:
        write(part)
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)

"""Copies the files under an fsspec URL to a temporary folder, so that all cores can read them."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import fsspec

from orch.offline.files import InputFile, is_hidden
from orch_analysis.errors import InputError

STALL_TIMEOUT_S = 60.0

_CONNECTIONS = 8
_CHUNK_BYTES = 4 << 20
# A bucket often holds checkpoints beside the traces, and only a name can rule those out cheaply.
_WANTED = re.compile(
    r"\.(json|gz|trace|txt|folded|collapsed|raw|prof|pstats|parquet|msgpack)$", re.I
)


@contextmanager
def downloaded(url: str) -> Iterator[list[InputFile]]:
    """Gives up once nothing has arrived for STALL_TIMEOUT_S: s3fs alone can wait for ever."""
    # A presigned link's query is a secret, and names end up in summaries.
    name = url.partition("?")[0] if url.startswith("http") else url
    # This pool's threads are daemons, so one that is stuck does not keep the process alive.
    with TemporaryDirectory(prefix="orch-") as folder, ThreadPool(_CONNECTIONS) as pool:
        download = _Download(url, name, Path(folder))
        try:
            keys = download.wait(pool.apply_async(download.list_keys))
            files = download.wait(pool.map_async(download.copy, keys, chunksize=1))
        except FileNotFoundError:
            raise InputError(f"{name} does not exist. Check the URL.") from None
        except Exception as error:  # Every file system has errors of its own.
            cause = str(error).replace(url, name) or type(error).__name__
            raise InputError(
                f"{name} cannot be read ({cause}). Check the URL, the credentials and, for S3, "
                "AWS_ENDPOINT_URL."
            ) from None
        yield files


class _Download:
    def __init__(self, url: str, name: str, folder: Path) -> None:
        self._url, self._name, self._folder = url, name, folder
        self._progress_at = time.monotonic()

    def wait(self, result: Any) -> Any:
        while not result.ready():
            if time.monotonic() - self._progress_at > STALL_TIMEOUT_S:
                raise TimeoutError(f"nothing arrived for {STALL_TIMEOUT_S:g} s")
            result.wait(0.2)
        self._progress_at = time.monotonic()
        return result.get()

    def list_keys(self) -> list[tuple[str, str]]:
        """Each key, with its path below the URL: empty where the URL is the file itself."""
        self._files, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        if self._files.isfile(root):
            return [(root, "")]
        keys = self._files.find(root)
        if not keys:
            raise FileNotFoundError
        below = [(key, key.removeprefix(root).lstrip("/")) for key in keys]
        # Leaving out hidden parts also keeps a key with `..` inside the folder.
        return [
            (key, path)
            for key, path in below
            if _WANTED.search(path) and not any(map(is_hidden, path.split("/")))
        ]

    def copy(self, item: tuple[str, str]) -> InputFile:
        key, below = item
        path = self._folder / (below or PurePosixPath(self._name).name.lstrip(".") or "trace")
        path.parent.mkdir(parents=True, exist_ok=True)
        # With no block size, HTTP is one request: many servers cannot send ranges.
        options = {"block_size": 0} if key.startswith("http") else {"cache_type": "none"}
        with self._files.open(key, "rb", **options) as source, path.open("wb") as copy:
            while chunk := source.read(_CHUNK_BYTES):
                copy.write(chunk)
                self._progress_at = time.monotonic()
        name = f"{self._name.rstrip('/')}/{below}" if below else self._name
        return InputFile(path, name, path.stat().st_size)

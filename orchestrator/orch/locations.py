"""Tells session ids from paths, and turns the paths and URLs that a user names into local files."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from orch.errors import InputError
from orch_storage import layout

A = TypeVar("A")
R = TypeVar("R")

STALL_TIMEOUT_S = 60.0

_ID_PREFIX = re.compile(r"latest|[0-9][0-9a-f-]*")
_CONNECTIONS = 8
_CHUNK_BYTES = 4 << 20
# A bucket often holds checkpoints beside the traces, and only a name can rule those out cheaply.
_WANTED = re.compile(
    r"\.(json|gz|trace|txt|folded|collapsed|raw|prof|pstats|parquet|msgpack|pickle|pkl|log|out|err)$",
    re.I,
)


class InputFile(NamedTuple):
    path: Path
    name: str
    """The name to show to the user, which for a downloaded file is its URL."""
    size_bytes: int


def is_session_id(reference: str, *, takes_files: bool) -> bool:
    """Return whether a reference is to be looked up in the store, as an id, a prefix or `latest`.

    A path of the same name wins if the caller can use it. That is any path if it `takes_files`,
    and otherwise only a session's folder.
    """
    if takes_files:
        return _ID_PREFIX.fullmatch(reference) is not None and not Path(reference).exists()
    return "/" not in reference and not Path(reference, layout.MANIFEST).is_file()


def is_among(number: int, ranges: Sequence[range] | None) -> bool:
    """Return whether a list such as `--ranks` selects a number. None selects them all."""
    return ranges is None or any(number in numbers for numbers in ranges)


def is_session_url(reference: str) -> bool:
    last = reference.rstrip("/").rpartition("/")[2]
    return "://" in reference and layout.SESSION_ID.fullmatch(last) is not None


@contextmanager
def found_files(locations: Sequence[str]) -> Iterator[list[InputFile]]:
    """Yield each file once, in natural order. Remote files have local copies during the block."""
    # This loads numpy, which the SDK's client has no need of.
    from orch_analysis.read.trace.ranks import natural_order

    if not locations:
        raise InputError("Name at least one trace, folder or URL.")
    found: dict[str, InputFile] = {}
    with ExitStack() as copies:
        for location in locations:
            is_url = "://" in location
            files = copies.enter_context(_downloaded(location)) if is_url else _local(location)
            for file in files:
                found.setdefault(os.path.realpath(file.path), file)
        if not found:
            raise InputError(f"There is no file in {', '.join(locations)}. Check the path.")
        yield sorted(found.values(), key=lambda file: natural_order(file.name))


def download_all(
    fetch: Callable[[A], R], items: Iterable[A], check_progress: Callable[[], None] | None = None
) -> list[R]:
    """Call `fetch` on several items at once, and return the results in order.

    The first failure drops the items that have not begun. If `fetch` has no deadline of its own,
    pass `check_progress`: it is called while waiting, and raises to abandon the downloads.
    """
    from multiprocessing.pool import ThreadPool

    # This pool's threads are daemons, so one that is stuck does not keep the process alive.
    pool = ThreadPool(_CONNECTIONS)
    try:
        results = []
        for pending in [pool.apply_async(fetch, (item,)) for item in items]:
            while check_progress and not pending.ready():
                check_progress()
                pending.wait(0.2)
            results.append(pending.get())
        return results
    finally:
        pool.terminate()
        if check_progress is None:
            pool.join()


def _is_hidden(name: str) -> bool:
    """Match names such as .git, .ipynb_checkpoints, and what macOS adds to an archive."""
    return name.startswith(".") or name == "__MACOSX"


def _local(location: str) -> list[InputFile]:
    path = Path(os.path.expanduser(location))  # noqa: PTH111  (pathlib's raises on an unknown user)
    try:
        if not location:
            raise FileNotFoundError
        paths = _walk(path, set()) if path.is_dir() else [path]
        return [InputFile(file, str(file), file.stat().st_size) for file in paths]
    except FileNotFoundError:
        raise InputError(f"{location!r} does not exist. Name a trace, a folder or a URL.") from None
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}).") from None


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield a folder's files. Links are followed, once each: people gather ranks with them."""
    seen.add(folder.resolve())
    for child in folder.iterdir():
        if _is_hidden(child.name):
            continue
        if child.is_file():
            yield child
        elif child.is_dir() and child.resolve() not in seen and os.access(child, os.R_OK):
            yield from _walk(child, seen)


@contextmanager
def _downloaded(url: str) -> Iterator[list[InputFile]]:
    """Copy the files under an fsspec URL to a temporary folder, where all cores can read them."""
    from tempfile import TemporaryDirectory

    # A presigned link's query is a secret, and names end up in summaries.
    name = url.partition("?")[0] if url.startswith("http") else url
    with TemporaryDirectory(prefix="orch-") as folder:
        download = _UrlDownload(name, Path(folder))
        try:
            (keys,) = download_all(download.list_keys, [url], download.check_progress)
            files = download_all(download.copy, keys, download.check_progress)
        except FileNotFoundError:
            raise InputError(f"{name} does not exist. Check the URL.") from None
        except Exception as error:  # Every file system has errors of its own.
            cause = str(error).replace(url, name) or type(error).__name__
            raise InputError(
                f"{name} cannot be read ({cause}). Check the URL, the credentials and, for S3, "
                "AWS_ENDPOINT_URL."
            ) from None
        yield files


class _UrlDownload:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._progress_at = time.monotonic()

    def check_progress(self) -> None:
        """Raise once nothing has arrived for STALL_TIMEOUT_S, as s3fs alone can wait for ever."""
        if time.monotonic() - self._progress_at > STALL_TIMEOUT_S:
            raise TimeoutError(f"nothing arrived for {STALL_TIMEOUT_S:g} s")

    def list_keys(self, url: str) -> list[tuple[str, str]]:
        """Return each key with its path below the URL, which is empty if the URL is the file."""
        import fsspec

        self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        if self._files.isfile(root):
            return [(root, "")]
        keys = self._files.find(root)
        self._progress_at = time.monotonic()
        if not keys:
            raise FileNotFoundError
        below = [(key, key.removeprefix(root).lstrip("/")) for key in keys]
        # Leaving out hidden parts also keeps a key with `..` inside the folder.
        return [
            (key, path)
            for key, path in below
            if _WANTED.search(path) and not any(map(_is_hidden, path.split("/")))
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

"""From what a user types (files, folders, globs, numbered patterns, URLs) to files."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from jaxstream.storage.files import Checksums, File, LocalFile, local_stat
from jaxstream.storage.pool import each
from jaxstream.storage.remote import RemoteFile, Store, client_of, is_http, remote_stat

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_NUMBERED = 1_000_000
_NUMBERED = re.compile(r"\{(\d+)\.\.(\d+)\}")


def is_remote(url: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]*://", url) is not None


def as_url(path: str | os.PathLike[str]) -> str:
    """A URL as it is, or an absolute path, so that a later change of directory does no harm."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def as_urls(paths: Paths) -> list[str]:
    urls = [as_url(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not urls:
        raise ValueError("no path was given")
    return urls


def declared(url: str, size: int, checksums: Checksums, store: Store) -> File:
    """A file that a manifest lists. Nothing is looked up until it is used."""
    return RemoteFile(store, url, size, None, checksums) if is_remote(url) else LocalFile(url, size, None, checksums)


def find_file(url: str, store: Store, *, guess: bool = False) -> File | None:
    """The file at exactly this place, if there is one.

    A bucket behind a web address answers 403 for what it lacks, so for a `guess` that counts as no file.
    """
    try:
        if not is_remote(url):
            status = os.stat(url)
            return LocalFile(url, *local_stat(status)) if stat.S_ISREG(status.st_mode) else None
        info = client_of(store).request(url, "info", url)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        if guess and is_http(url):
            return None
        raise
    return RemoteFile(store, url, *remote_stat(url, info)) if info["type"] == "file" else None


def list_files(paths: Paths, store: Store, *, index: str | None = None) -> list[tuple[str, list[File]]]:
    """For each path given, its root folder and its files, sorted. Hidden files in folders are passed over.

    If a folder holds a file named `index`, that file stands for the folder, which saves a listing.
    """
    given = as_urls(paths)
    return each(lambda url: _expand(url, store, index), given, concurrent=any(map(is_remote, given)))


def name_order(url: str) -> list[str]:
    """The sort key of a path: by code point, a folder at a time, whatever the locale or the store."""
    return url.split("/")


def _expand(url: str, store: Store, index: str | None) -> tuple[str, list[File]]:
    remote = is_remote(url)
    wild = re.search(r"[*{]" if is_http(url) else r"[*?\[{]", url)
    if not (wild and remote):  # A local name that exists is taken as it is, brackets and all.
        for candidate in ([f"{url}/{index}"] if index and "?" not in url else []) + [url]:
            if file := find_file(candidate, store, guess=candidate != url):
                return candidate.rpartition("/")[0], [file]
        if (files := _under(url, store)) or (not remote and os.path.isdir(url)):
            return url, files
    if not wild:
        raise FileNotFoundError(f"{url} does not exist")
    root = url[: wild.start()].rpartition("/")[0]
    if numbered := _NUMBERED.search(url):
        first, last = int(numbered[1]), int(numbered[2])
        if not 0 <= last - first < MAX_NUMBERED:
            raise ValueError(f"{numbered[0]} in {url} must count upwards, over at most {MAX_NUMBERED} numbers")
        numbers = (str(n).zfill(len(numbered[1])) for n in range(first, last + 1))
        names = (url[: numbered.start()] + number + url[numbered.end() :] for number in numbers)
        found = each(lambda name: _expand(name, store, index)[1], names, concurrent=remote)
        return root, [file for files in found for file in files]
    if remote:
        matches = client_of(store).request(url, "glob", url, detail=True)
        files = list(_listed(url, matches, store))
        for name, info in matches.items():
            files += _under(_with_protocol(url, name), store) if info["type"] != "file" else []
    else:
        files = [f for name in glob.glob(url, recursive=True) for f in _local(name, store)]
    if not files:
        raise FileNotFoundError(f"no file matches {url}")
    return root, sorted({file.url: file for file in files}.values(), key=lambda file: name_order(file.url))


def _local(name: str, store: Store) -> list[File]:
    if os.path.isdir(name):
        return _under(name.rstrip("/"), store)
    if not os.path.exists(name):
        raise FileNotFoundError(f"{name} is a link to a file that does not exist")
    return [file] if (file := find_file(name, store)) else []


def _under(folder: str, store: Store) -> list[File]:
    if is_http(folder):
        return []
    if is_remote(folder):
        found = _listed(folder, client_of(store).request(folder, "find", folder, detail=True), store)
        files = [file for file in found if "/." not in file.url[len(folder) :]]
        return sorted(files, key=lambda file: name_order(file.url))
    if not os.path.isdir(folder):
        return []
    files = []
    for name in sorted(os.listdir(folder)):
        path = f"{folder}/{name}"
        looped = os.path.islink(path) and f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(path)}/")
        if not name.startswith(".") and not looped:
            files += _local(path, store)
    return files


def _with_protocol(like: str, name: str) -> str:
    return name if is_remote(name) else f"{like.partition('://')[0]}://{name.lstrip('/')}"


def _listed(like: str, listing: dict[str, Any], store: Store) -> Iterator[File]:
    for name, info in listing.items():
        url = _with_protocol(like, name)
        if info["type"] == "file" and not name.endswith("/"):
            # An HTTP index page gives names alone.
            file = find_file(url, store) if is_http(url) else RemoteFile(store, url, *remote_stat(url, info))
            yield from [file] if file else []

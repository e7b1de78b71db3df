"""The folders and files of a disk or a store, as one search sees them."""

import contextlib
import os
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

from jaxstream import checks
from jaxstream.storage.addresses import names_version, split_query
from jaxstream.storage.backends.base import Entry
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.files import File, LocalFile, local_stat
from jaxstream.storage.pool import each
from jaxstream.storage.remote import RemoteFile

_WORTH_LISTING = 8
"""A page of a listing takes about as long as looking up this many files."""


class Tree(ABC):
    """A folder that cannot be listed is an error, never an empty one."""

    remote = False

    @abstractmethod
    def file(self, address: str, *, guess: bool = False) -> File | None:
        """Returns the file at exactly this place. A `guess` is a name that the user did not give."""

    @abstractmethod
    def children(self, folder: str, stem: str = "") -> list[tuple[str, bool]]:
        """Returns the name of each entry that starts with `stem`, and whether it is a folder."""

    def listed(self, address: str) -> list[File]:
        """Returns the file at a place that `children` gave, if it is an ordinary one."""
        file = self.file(address)
        return [file] if file else []

    def walk(self, top: str) -> list[tuple[str, list[str]]]:
        """Returns `top` and each folder under it, with the names of its files. What is hidden is left out."""
        found: list[tuple[str, list[str]]] = []
        level = [top]
        while level:
            folders = level
            level = []
            for folder, children in zip(folders, each(self.children, folders, concurrent=self.remote), strict=True):
                visible = [child for child in children if not child[0].startswith(".")]
                found.append((folder, [name for name, is_folder in visible if not is_folder]))
                level += [f"{folder}/{name}" for name, is_folder in visible if is_folder]
        return found

    def under(self, top: str) -> list[File]:
        return [file for folder, names in self.walk(top) for name in names for file in self.listed(f"{folder}/{name}")]


class LocalTree(Tree):
    def __init__(self) -> None:
        self._inodes: dict[str, int] = {}

    def file(self, address: str, *, guess: bool = False) -> File | None:
        try:
            status = os.stat(address)
        except (FileNotFoundError, NotADirectoryError):
            return None
        self._inodes[address] = status.st_ino
        return LocalFile(address, *local_stat(status)) if stat.S_ISREG(status.st_mode) else None

    def children(self, folder: str, stem: str = "") -> list[tuple[str, bool]]:
        try:
            with os.scandir(folder or "/") as found:
                entries = [entry for entry in found if entry.name.startswith(stem)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        kinds = ((e, os.path.isdir(e) if e.is_symlink() else e.is_dir()) for e in entries)
        return [(entry.name, is_folder) for entry, is_folder in kinds if not (is_folder and _leads_nowhere_new(entry))]

    def listed(self, address: str) -> list[File]:
        if not os.path.exists(address) and os.path.islink(address):
            raise FileNotFoundError(f"{address} is a link to a file that does not exist, or to itself")
        return super().listed(address)

    def without_links(self, root: str, files: list[File]) -> list[File]:
        """Returns the files, less those that are only another way to reach one of them, such as a link `latest`.

        Links that merely share a target elsewhere all stay, since caches such as the Hub's keep equal files once.
        """
        by_inode = defaultdict(list)
        for file in files:
            by_inode[self._inodes[file.url]].append(file.url)
        real_root = os.path.realpath(root)
        dropped = set()
        for urls in by_inode.values():
            if len(urls) > 1:
                # Of the ways to one place, that which passes through no link stays when the links are moved.
                ways = sorted(urls, key=lambda url: _place(url) != real_root + url[len(root) :])
                kept: dict[str, str] = {}
                for url in ways:
                    kept.setdefault(_place(url), url)
                targets = {url for place, url in kept.items() if kept.keys().isdisjoint(_followed(place))}
                dropped |= set(urls) - targets
        return [file for file in files if file.url not in dropped]


def _place(path: str) -> str:
    """Returns the path with the links among its folders resolved. The file itself may still be a link."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _followed(place: str) -> Iterator[str]:
    """Yields each place that a link leads through on the way to its file."""
    while os.path.islink(place):
        place = _place(os.path.join(os.path.dirname(place), os.readlink(place)))
        yield place


def _leads_nowhere_new(folder: os.DirEntry[str]) -> bool:
    """Returns whether this is a link back to a folder that the search came through, or the file system's own folder."""
    if not folder.is_symlink():
        return folder.name == "lost+found" and not os.access(folder, os.R_OK)
    target = os.path.join(os.path.realpath(folder), "")
    path = folder.path
    while path != os.path.dirname(path):
        path = os.path.dirname(path)
        if os.path.join(os.path.realpath(path), "").startswith(target):
            return True
    return False


class RemoteTree(Tree):
    """Remembers its listings, so that a look for a file's neighbours costs no request."""

    remote = True

    def __init__(self, store: Store) -> None:
        self._store = store
        self._client = client_of(store)
        self._pins: dict[str, str] = {}
        # For a folder: the stem that it was listed with, and its entries. A subfolder's key ends in a slash.
        self._known: dict[str, tuple[str, dict[str, Entry]]] = {}

    def pin(self, address: str) -> str:
        return self._client.request(address, lambda backend: backend.pin(address, self._pins))

    def _lists_all(self, address: str) -> bool:
        return self._client.request(address, lambda backend: backend.complete_listings)

    def _remembered(self, folder: str, stem: str) -> dict[str, Entry] | None:
        known = self._known.get(folder)
        if known and stem.startswith(known[0]):
            return known[1]
        parent, _, name = folder.rpartition("/")
        known = self._known.get(parent)
        if known and name.startswith(known[0]) and f"{name}/" not in known[1]:
            return {}
        return None

    def _list(self, folder: str, stem: str, pages: int = checks.LIMIT) -> dict[str, Entry]:
        entries = self._client.entries(folder, stem, pages=pages)
        found = {entry.name + "/" * entry.folder: entry for entry in entries or ()}
        if entries is not None and self._lists_all(folder):
            self._known[folder] = stem, found
        return found

    def foresee(self, addresses: list[str]) -> None:
        """Lists each folder that holds many of these, where that is allowed and cheaper than a look at each."""
        names = defaultdict(list)
        for address in addresses:
            folder, _, name = address.rpartition("/")
            names[folder].append(name)

        def look(folder: str) -> None:
            stem = os.path.commonprefix(names[folder])  # noqa: RUF071
            with contextlib.suppress(PermissionError):
                self._list(folder, stem, pages=len(names[folder]) // _WORTH_LISTING)

        crowded = [folder for folder in names if len(names[folder]) >= _WORTH_LISTING and not folder.endswith(":/")]
        each(look, filter(self._lists_all, crowded), concurrent=True)

    def file(self, address: str, *, guess: bool = False) -> File | None:
        folder, _, name = split_query(address)[0].rpartition("/")
        try:
            known = None if names_version(address) else self._remembered(folder, name)  # A listing has the newest.
            entry = self._client.stat(address) if known is None else known.get(name)
        except FileNotFoundError:
            return None
        except PermissionError:
            if guess and not self._is_listed(folder, name):
                return None
            raise
        return None if entry is None or entry.folder else RemoteFile.found(self._store, address, entry)

    def _is_listed(self, folder: str, name: str) -> bool:
        """A store says "denied" of what it lacks to those who may not list. To those who may, it means it."""
        try:
            return self._lists_all(folder) and name in self._list(folder, name)
        except PermissionError:
            return False

    def children(self, folder: str, stem: str = "") -> list[tuple[str, bool]]:
        known = self._remembered(folder, stem)
        entries = self._list(folder, stem) if known is None else known
        return [(entry.name, entry.folder) for entry in entries.values() if entry.name.startswith(stem)]

    def walk(self, top: str) -> list[tuple[str, list[str]]]:
        """Starts with one listing of all that lies under `top`, on stores that have such."""
        known = self._remembered(top, "")
        if self._lists_all(top) and (known is None or any(entry.folder for entry in known.values())):
            folders: dict[str, dict[str, Entry]] = defaultdict(dict, {top: {}})
            for entry in self._client.entries(top, deep=True) or ():
                *parents, name = entry.name.split("/")
                folder = top
                for parent in parents:
                    folders[folder][f"{parent}/"] = Entry(parent, folder=True)
                    folder = f"{folder}/{parent}"
                folders[folder][name + "/" * entry.folder] = entry._replace(name=name)
            self._known.update((folder, ("", entries)) for folder, entries in folders.items())
        return super().walk(top)

    def under(self, top: str) -> list[File]:
        return super().under(top) if self._lists_all(top) else []

"""Expands what a user types (files, folders, globs, numbered patterns, URLs) into files."""

import os
import re
from fnmatch import fnmatchcase
from functools import cached_property

from jaxstream.storage.addresses import Paths, as_urls, is_http, is_remote, name_order, shown, split_query
from jaxstream.storage.client import Store
from jaxstream.storage.files import Checksums, File, LocalFile
from jaxstream.storage.pool import each
from jaxstream.storage.remote import RemoteFile
from jaxstream.storage.trees import LocalTree, RemoteTree, Tree

MAX_NUMBERED = 1_000_000
NUMBERED = re.compile(r"\{(\d+)\.\.(\d+)\}")


def find_file(url: str, store: Store, *, guess: bool = False) -> File | None:
    """Returns the file at exactly this place, if there is one.

    A store answers 403 for what it lacks to those who may not list, so for a `guess` that counts as no file.
    """
    listing = Listing(store)
    return listing.file(listing.pinned(url), guess=guess)


def declared(address: str, size: int, checksums: Checksums, store: Store) -> File:
    """Returns a file that a manifest lists. Nothing is looked up until it is used."""
    if is_remote(address):
        return RemoteFile(store, address, size, None, checksums)
    return LocalFile(address, size, None, checksums)


class Listing:
    """One search for files. It takes the store to stand still meanwhile, and asks nothing that it has been told."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._local = LocalTree()

    @cached_property
    def _remote(self) -> RemoteTree:
        return RemoteTree(self._store)

    def _tree(self, address: str) -> Tree:
        return self._remote if is_remote(address) else self._local

    def pinned(self, address: str) -> str:
        several_repositories = NUMBERED.search("/".join(address.split("/")[:5]))
        return self._remote.pin(address) if is_remote(address) and not several_repositories else address

    def addresses(self, paths: Paths) -> list[str]:
        """Returns the paths as the other methods take them."""
        given = [self.pinned(address) for address in as_urls(paths)]
        self._foresee(given)
        return given

    def _foresee(self, addresses: list[str]) -> None:
        plain = [address for address in addresses if is_remote(address) and not re.search(r"[*{]", address)]
        if plain:
            self._remote.foresee(plain)

    def file(self, address: str, *, guess: bool = False) -> File | None:
        return self._tree(address).file(address, guess=guess)

    def children(self, folder: str, stem: str = "") -> list[tuple[str, bool]]:
        return self._tree(folder).children(folder, stem)

    def without_links(self, root: str, files: list[File]) -> list[File]:
        """Returns the files that were found under `root`, each by one name only. An object store has no links."""
        return files if any(file.remote for file in files) else self._local.without_links(root, files)

    def expand(self, address: str, manifest: str | None = None) -> tuple[str, list[File]]:
        """Returns the address of the folder where the search began, and the files that the path stands for.

        If a folder holds a file named `manifest`, that file stands for the folder, which saves a listing.
        """
        tree = self._tree(address)
        path, query = split_query(address)
        literal = _literal_length(path)
        numbered = NUMBERED.search(address, literal)
        wild = _wildcards(address).search(path, literal)
        # A name that exists is taken as it is, brackets and all.
        if not (tree.remote and (numbered or "*" in path)):
            for candidate in ([f"{address}/{manifest}"] if manifest and not query else []) + [address]:
                file = tree.file(candidate, guess=candidate != address)
                if file:
                    return split_query(candidate)[0].rpartition("/")[0], [file]
            files = tree.under(address)
            if files or (not tree.remote and os.path.isdir(address)):
                return address, _in_order(files)
        if not (wild or numbered):
            raise FileNotFoundError(f"{shown(address)} does not exist")
        first = min(match.start() for match in (wild, numbered) if match)
        root = path[:first].rpartition("/")[0]
        if numbered:
            names = [self.pinned(name) for name in _counted(address, numbered)]
            self._foresee(names)
            found = each(lambda name: self.expand(name, manifest)[1], names, concurrent=tree.remote)
            return root, [file for files in found for file in files]
        parts = path[len(root) + 1 :].split("/")
        while len(parts) > 1 and "*" not in parts[0] and (parts[0], True) in tree.children(root, parts[0]):
            root = f"{root}/{parts.pop(0)}"
        files = _matches(tree, root, parts)
        if not files:
            raise FileNotFoundError(f"no file matches {shown(address)}")
        return root, _in_order(files)


def _wildcards(address: str) -> re.Pattern[str]:
    """Returns a pattern for the characters that make a glob. In a web address the others have their own meanings."""
    return re.compile(r"\*" if is_http(address) else r"[*?\[]")


def _in_order(files: list[File]) -> list[File]:
    return sorted({file.url: file for file in files}.values(), key=lambda file: name_order(file.url))


def _literal_length(path: str) -> int:
    """Returns how much of the path cannot be a pattern: a bucket's name, or folders that have those very names.

    A folder named `*` is too easily made by accident, so it counts only on the way to the working or home folder.
    """
    if is_remote(path):
        host = re.match(r"[^/]*//[^/{]*", path)
        return host.end() if host else 0
    if not re.search(r"[*?\[{]", path):
        return len(path)
    anchors = [os.path.expanduser("~"), os.path.realpath(".") if os.path.exists(".") else "/"]
    length = max(len(os.path.commonpath([path, os.path.abspath(anchor)])) for anchor in anchors)
    while True:
        end = path.find("/", length + 1)
        if end < 0 or "*" in path[length:end] or not os.path.isdir(path[:end]):
            return length
        length = end


def _counted(address: str, numbered: re.Match[str]) -> list[str]:
    first, last = map(int, numbered.groups())
    if not 0 <= last - first < MAX_NUMBERED:
        raise ValueError(f"{numbered[0]} in {shown(address)} must count upwards, over at most {MAX_NUMBERED} numbers")
    numbers = (str(number).zfill(len(numbered[1])) for number in range(first, last + 1))
    return [address[: numbered.start()] + number + address[numbered.end() :] for number in numbers]


def _matches(tree: Tree, root: str, parts: list[str]) -> list[File]:
    """Returns the files that a glob matches, and those in the folders that it matches, found a level at a time."""

    def step(folder: str, part: str, last: bool) -> list[tuple[str, bool | None]]:
        """Returns the places that `part` leads to, and whether each is a folder, if that is known."""
        if part == "**":
            walked = tree.walk(folder)
            if last:
                return [(f"{place}/{name}", False) for place, names in walked for name in names]
            return [(place, True) for place, _ in walked]
        wild = _wildcards(folder).search(part)
        if not wild:
            return [(f"{folder}/{part}", None)]
        children = tree.children(folder, part[: wild.start()])
        named = [child for child in children if child[0] == part and "*" not in part]
        visible = (child for child in children if part.startswith(".") or not child[0].startswith("."))
        chosen = named or [child for child in visible if fnmatchcase(child[0], part)]
        return [(f"{folder}/{name}", is_folder) for name, is_folder in chosen if last or is_folder]

    def files_at(place: tuple[str, bool | None]) -> list[File]:
        address, is_folder = place
        files = [] if is_folder else tree.listed(address)
        return files if files or is_folder is False else tree.under(address)

    places: list[tuple[str, bool | None]] = [(root, True)]
    for number, part in enumerate(parts, 1):
        jobs = [(folder, part, number == len(parts)) for folder, _ in places]
        steps = each(lambda job: step(*job), jobs, concurrent=tree.remote)
        places = list(dict.fromkeys(place for found in steps for place in found))
    return [file for files in each(files_at, places, concurrent=tree.remote) for file in files]

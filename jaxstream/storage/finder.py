"""The one finder of data files, which every reader uses.

A file that the user names is read as it is. A folder or a pattern stands for files that the user has not looked at one
by one, so the finder leaves out what is plainly not data, and refuses what would give the wrong data.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec

from jaxstream.storage import filerules
from jaxstream.storage.addresses import Paths, is_remote, shared_folder, shown, shown_together
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import clutter_among
from jaxstream.storage.listing import NUMBERED, Listing
from jaxstream.storage.pool import each

log = logging.getLogger("jaxstream")


@dataclass(frozen=True)
class Match:
    """The files that one of the user's paths stands for, and the folder in which the search for them began."""

    path: str
    root: str
    files: list[File]

    @property
    def is_named(self) -> bool:
        """Whether the path is the name of a file, and not a folder or a pattern."""
        return len(self.files) == 1 and self.files[0].url == self.path

    @cached_property
    def names(self) -> list[str]:
        """Each file's path under the root."""
        start = len(shown(self.root))
        return [file.url[start:].lstrip("/") for file in self.files]


def match_of(listing: Listing, path: str) -> Match:
    return Match(shown(path), *listing.expand(path))


def check_found(paths: object) -> None:
    """Refuses a `FileList` that still holds both splits of a folder. Until a reader gets it, it can be filtered."""
    check = getattr(paths, "_check_splits", None)
    if check:
        check()


class Finder:
    """Lists what some paths hold, less hidden files, READMEs and markers. `files` then chooses the data among them.

    Files in the folder `outside` are left out, so that a program does not read what it writes. A reader for which one
    file can stand for others gives its own `expand`.

    >>> for name in ("a.parquet", "b.parquet", "notes.txt", "_SUCCESS"):
    ...     (folder / name).touch()
    >>> finder = Finder(folder, js.Store())
    >>> len(finder.candidates), len(finder.files(lambda url: url.endswith(".parquet"), ".parquet"))
    (3, 2)
    """

    def __init__(
        self, paths: Paths, store: Store, *, outside: str = "", expand: Callable[[Listing, str], Match] = match_of
    ) -> None:
        check_found(paths)
        self.listing = Listing(store)
        given = self.listing.addresses(paths)
        self.name = shown_together(given)
        self.remote = any(map(is_remote, given))
        matches = each(partial(expand, self.listing), given, concurrent=self.remote)
        if outside:
            matches = _outside(matches, outside)
        self._matches = [_without_clutter(match) for match in matches]

    @property
    def candidates(self) -> list[File]:
        """All the files that may be data, from whose names a reader can tell the format."""
        return [file for match in self._matches for file in match.files]

    @property
    def root(self) -> str:
        """The deepest folder that holds all the paths."""
        return shared_folder(shown(match.root) for match in self._matches)

    def files(
        self, wanted: Callable[[str], bool] = lambda url: True, ending: str = "", *, any_name: bool = False
    ) -> list[File]:
        """Returns the files to read: those of each path in turn, sorted. There is at least one.

        `wanted` says whether a URL has one of the format's endings, which `ending` gives in words. With `any_name`, a
        path that has no such file stands for all of its files.
        """
        files = []
        for match in self._matches:
            if not match.is_named:
                match = self._checked(_chosen(_as_saved(match), wanted, ending, any_name))
                filerules.check_splits(match.path, match.names)
            files += match.files
        if not files:
            raise FileNotFoundError(f"there are no files in {self.name}")
        return files

    def matches(self) -> list[Match]:
        """Returns every file of each path, for a list that the user may yet filter. So splits are not checked."""
        return [match if match.is_named else self._checked(match) for match in self._matches]

    def _checked(self, match: Match) -> Match:
        if not NUMBERED.search(match.path):  # A range of numbers names its files, perhaps where none may be listed.
            filerules.check_table_log(self.listing, match.root, match.names)
            filerules.check_shards(match.path, match.names)
        files = self.listing.without_links(match.root, match.files)
        return match if len(files) == len(match.files) else replace(match, files=files)


def _outside(matches: list[Match], folder: str) -> list[Match]:
    prefix = f"{folder}/"
    kept = [replace(m, files=[file for file in m.files if not file.url.startswith(prefix)]) for m in matches]
    if any(match.files for match in matches) and not any(match.files for match in kept):
        raise ValueError(f"the inputs lie inside the output folder, {folder}; write to a new folder")
    return kept


def _without_clutter(match: Match) -> Match:
    names = match.names
    clutter = clutter_among(names)
    if not clutter:
        return match
    log.info("passed over %d file(s) in %s that are not data, such as %r", len(clutter), match.path, min(clutter))
    return replace(match, files=[file for file, name in zip(match.files, names, strict=True) if name not in clutter])


def _chosen(match: Match, wanted: Callable[[str], bool], ending: str, any_name: bool) -> Match:
    files = [file for file in match.files if wanted(file.url)]
    if len(files) == len(match.files) or (any_name and not files):
        return match
    if not files:
        raise DataError(f"{match.path} holds no {ending} file")
    others = [file for file in match.files if not wanted(file.url)]
    filerules.check_skipped(files, others, wanted, ending)
    log.info("passed over %d file(s) not named %s, such as %r", len(others), ending, others[0].url)
    return replace(match, files=files)


class _DataFile(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    """The file state.json, as `save_to_disk` of the datasets library writes it."""

    files: list[_DataFile] = msgspec.field(name="_data_files")


def _as_saved(match: Match) -> Match:
    """Narrows a folder from `save_to_disk` to the files that it lists. Those that `map` left there are other data."""
    named = dict(zip(match.names, match.files, strict=True))
    if not any(name.endswith(".arrow") for name in named):
        return match
    if "dataset_dict.json" in named:
        splits = sorted({name.partition("/")[0] for name in named if "/" in name})
        raise DataError(f"{shown(match.root)} holds the splits {splits}; open the folder of one")
    state = named.get("state.json")
    if state is None:
        return match
    text = state.read(0, state.size)
    try:
        names = [entry.filename for entry in msgspec.json.decode(text, type=_SavedDataset).files]
    except (ValueError, RecursionError):
        return match  # It is another program's file.
    for name in names:
        if name not in named:
            raise DataError(f"{os.path.dirname(state.url)}/{name} is missing, though {state.url} lists it")
    return replace(match, files=[named[name] for name in names])

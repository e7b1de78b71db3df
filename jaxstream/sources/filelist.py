"""Sorted lists of files: filtered, sampled, balanced by label and split."""

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.order.arrays import digest
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute
from jaxstream.order.shares import shares, split_ranges
from jaxstream.saved import filelists, schemas
from jaxstream.sources import filelabels
from jaxstream.sources.filelabels import Label
from jaxstream.storage import filerules
from jaxstream.storage.addresses import (
    Paths,
    as_url,
    holds_credential,
    name_order,
    shared_folder,
    shown,
    split_query,
    unpinned,
)
from jaxstream.storage.client import Store
from jaxstream.storage.finder import Finder


@dataclass(frozen=True, repr=False)
class FileList:
    """A list of files that can be filtered, labelled, balanced and split in the same way on every machine.

    Make one with `FileList.find`. It is a sequence of paths, so `records`, `prepare` and `open_tokens` take it. The
    paths are kept as names under one folder, so samples and splits stay the same when that folder moves. A list never
    changes: its methods give new lists, and none of them reads a file.

    Args:
        root: The folder or URL that holds all the files.
        names: Each file's path under `root`.
        labels: Each file's label, or None if the files have none. `labelled` sets them.
        classes: Every label, in the order that numbers them. A part of a list keeps them all, so no number shifts.

    Examples:
        >>> for name in ("cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg", "dog/notes.txt"):
        ...     (folder / name).parent.mkdir(exist_ok=True)
        ...     (folder / name).touch()
        >>> files = js.FileList.find(folder).with_extensions("jpg").labelled()
        >>> train, test = files.split([1, 1], by="label")
        >>> train.names, train.labels
        (('cat/1.jpg', 'dog/1.jpg'), ('cat', 'dog'))
    """

    root: str
    names: tuple[str, ...]
    labels: tuple[Label, ...] | None = None
    classes: tuple[Label, ...] = ()
    _searched: tuple[tuple[str, str], ...] = field(default=(), init=False, compare=False)
    """The folders and patterns in which `find` saw training files beside held-out ones, each with its root."""
    _listed: Mapping[str, tuple[int, str]] = field(default_factory=dict, init=False, compare=False)
    """The size and the version that `find` saw of each remote file, by its name."""
    _store: Store | None = field(default=None, init=False, compare=False)
    _allowed: frozenset[str] = field(default_factory=rules.allowed, init=False, compare=False)

    @classmethod
    def find(
        cls, paths: Paths, *, root: str | os.PathLike[str] | None = None, store: Store | None = None
    ) -> "FileList":
        """Lists the files at some paths, sorted and each once. No file is opened.

        Hidden files, READMEs and markers such as `_SUCCESS` are passed over, unless they are named. A list may
        hold a folder's training files beside its held-out ones, but it must be narrowed to one split before it is read.

        Args:
            paths: A file, folder, glob, numbered pattern (`part-{000..127}.txt`) or URL, or a list of them. A folder
                stands for all the files under it.
            root: The folder that the names are relative to. By default it is the deepest that holds all of `paths`.
            store: How to reach URLs.

        Raises:
            FileNotFoundError: A path does not exist, or a pattern matches nothing.
        """
        store = store or Store()
        with rules.allow("mixed-splits"):  # `paths` may be a list that is still to be filtered.
            finder = Finder(paths, store)
        matches = finder.matches()
        base = shared_folder(unpinned(match.root) for match in matches) if root is None else as_url(root)
        prefix = base.rstrip("/") + "/"
        files = {unpinned(file.address): file for match in matches for file in match.files}
        urls = sorted(files, key=name_order)
        for url in urls:
            if not url.startswith(prefix):
                raise ValueError(f"{shown(url)} is not under {shown(prefix)}; list files of one store, under one root")
        found = cls(prefix[:-1], tuple(url[len(prefix) :] for url in urls))
        mixed = tuple((match.path, unpinned(match.root)) for match in matches if filerules.mixed_splits(match.names))
        listed = {url[len(prefix) :]: (f.size, f.version) for url, f in files.items() if f.remote and f.version}
        vars(found).update(_searched=mixed, _listed=listed, _store=store)
        return found

    def _with(self, **changes: Any) -> "FileList":
        """Returns a list that differs in these fields, and remembers all that this one does."""
        changed = copy.copy(self)
        vars(changed).update(changes, _allowed=self._allowed | rules.allowed())
        return changed

    @rules.remembering
    def _check_splits(self) -> None:
        for given, root in self._searched:
            filerules.check_splits(given, [path[len(root) + 1 :] for path in self if path.startswith(f"{root}/")])

    def __len__(self) -> int:
        """The number of files."""
        return len(self.names)

    def __getitem__(self, index: int | slice) -> Any:
        """Gives one file's whole path or, for a slice, a `FileList`.

        Args:
            index: A place or a slice. A negative one counts from the end, as in a Python list.
        """
        if isinstance(index, slice):
            return self._taken(range(len(self))[index])
        return f"{self.root}/{self.names[index]}"

    def __iter__(self) -> Iterator[str]:
        return (f"{self.root}/{name}" for name in self.names)

    def _taken(self, places: Iterable[int]) -> "FileList":
        chosen = list(places)
        labels = None if self.labels is None else tuple(self.labels[i] for i in chosen)
        return self._with(names=tuple(self.names[i] for i in chosen), labels=labels)

    def where(self, keep: Callable[[str], bool]) -> "FileList":
        """Keeps the files that pass a test.

        Args:
            keep: A function that is given each file's whole path, and returns whether to keep it.
        """
        return self._taken(i for i, path in enumerate(self) if keep(path))

    def with_extensions(self, *extensions: str) -> "FileList":
        """Keeps the files that have one of these endings, in any letter case.

        Args:
            *extensions: One or more endings, with or without the first dot, such as `"jpg"` or `".jsonl.gz"`.
        """
        if not extensions:
            raise ValueError("give at least one extension")
        endings = tuple("." + extension.lower().lstrip(".") for extension in extensions)
        return self.where(lambda path: split_query(path)[0].lower().endswith(endings))

    def sample(self, count: int | None = None, *, seed: int = 0) -> "FileList":
        """Shuffles the files, and keeps the first `count` of them.

        Args:
            count: The most files to keep. By default all are kept.
            seed: Decides the order. With one seed, a smaller sample is the start of a larger one.
        """
        cap = None if count is None else checks.integer("count", count, 1)
        return self._taken(_shuffled(range(len(self)), seed, filelists.SAMPLE)[:cap])

    @rules.remembering
    def labelled(
        self,
        by: str | re.Pattern[str] | Callable[[str], Label] | None = None,
        *,
        classes: Iterable[Label] | None = None,
    ) -> "FileList":
        """Gives each file a label. `records` then gives the label's number, which is its place in `classes`.

        Args:
            by: Where the label comes from. With None, it is the name of the file's folder. With a regular expression,
                it is the first group, or else the whole match, in the file's name. A function is given the whole path,
                and returns a string or an integer.
            classes: Every label, in the order that numbers them. By default they are the labels found here, sorted.
                Give a test list the training list's `classes`, or a label that it lacks would renumber the others.

        Raises:
            ValueError: A name does not match the pattern, or a label is not in `classes`. Or the folders' names are
                plainly not the classes, or would number them otherwise than the training folder beside them does.
        """
        labels = filelabels.labels_of(self, by)
        if classes is not None:
            return self._with(labels=labels, classes=filelabels.given_classes(classes, self, labels))
        if by is None and rules.applies("classes"):
            filelabels.check_folders(self, self._store)
        return self._with(labels=labels, classes=tuple(sorted(set(labels))))

    def _by_label(self) -> dict[Label, list[int]]:
        if self.labels is None:
            raise ValueError("these files have no labels; call labelled() first")
        members = defaultdict(list)
        for place, label in enumerate(self.labels):
            members[label].append(place)
        return {label: members[label] for label in self.classes if label in members}

    def balanced(self, *, max_labels: int | None = None, max_per_label: int | None = None, seed: int = 0) -> "FileList":
        """Draws the same number of files from each label, and lists them with the labels taking turns.

        That number is the count of the rarest label that is kept. The list must have been `labelled`.

        Args:
            max_labels: The most labels to keep, drawn at random. By default all are kept.
            max_per_label: The most files to keep of each label.
            seed: Decides which labels and files are drawn.
        """
        members = self._by_label()
        if max_labels is not None:
            kept = _shuffled(list(members), seed, filelists.LABELS)[: checks.integer("max_labels", max_labels, 1)]
            members = {label: members[label] for label in sorted(kept)}
        count = min(map(len, members.values()), default=0)
        if max_per_label is not None:
            count = min(count, checks.integer("max_per_label", max_per_label, 1))
        purpose = filelists.FILES_OF_LABEL.format
        picks = [_shuffled(places, seed, purpose(label))[:count] for label, places in members.items()]
        return self._taken(place for turn in zip(*picks, strict=True) for place in turn)

    @rules.remembering
    def split(self, weights: Iterable[float], *, by: str | None = None, seed: int = 0) -> list["FileList"]:
        """Shares out the files among several lists, each of which keeps this list's order.

        Args:
            weights: The parts' relative sizes, such as `[80, 10, 10]`.
            by: With `"position"`, each part is a run of consecutive files; call `sample` first for a random split.
                With `"label"`, each label's files are split in that way. With `"name"`, a hash of each file's name
                decides, so the sizes are approximate, but a file stays in its part when others come and go.
                By default it is `"position"`, but a split that leaves a part without some label is refused.
            seed: Goes into the hash for `by="name"`. The other ways do not use it.

        Returns:
            One list for each weight.
        """
        weights = list(weights)
        if by is not None and checks.choice("by", by, ("position", "label", "name")) == "name":
            ends = [int(end * Fraction(2**48)) for end in accumulate(shares(weights))]
            salt = str(checks.random_seed(seed))
            parts = np.searchsorted(ends, [int(digest(salt, name)[:12], 16) for name in self.names], "right")
            return [self._taken(np.flatnonzero(parts == part).tolist()) for part in range(len(weights))]
        strata: Iterable[Sequence[int]] = self._by_label().values() if by == "label" else [range(len(self))]
        chosen: list[list[int]] = [[] for _ in shares(weights)]
        for places in strata:
            for part, span in zip(chosen, split_ranges(len(places), weights), strict=True):
                part += places[span.start : span.stop]
        if by is None and self.labels is not None:
            filelabels.check_parts(self.labels, chosen, weights)
        return [self._taken(sorted(part)) for part in chosen]

    def to_json(self) -> str:
        """Gives the list as JSON text, for `from_json` to read.

        The text holds the paths whole, so it is refused if they seem to hold a credential, as signed URLs do.
        """
        for path in filter(holds_credential, self):
            rules.refuse(
                "credentials",
                f"the saved list would hold the login or signature of addresses such as {shown(path)!r}; save the "
                'plain addresses, and give credentials in Store(options={"headers": ...})',
            )
        saved = {"root": self.root, "names": self.names, "labels": self.labels, "classes": self.classes}
        return json.dumps({"format": filelists.FORMAT, "version": filelists.VERSION, **saved})

    @classmethod
    def from_json(cls, text: str | bytes, *, root: str | os.PathLike[str] | None = None) -> "FileList":
        """Reads a list that `to_json` saved. It does not check that the files are still there.

        Args:
            text: What `to_json` returned.
            root: The folder that holds the files now, if they have moved.

        Raises:
            ValueError: The text is damaged, is not a file list, or comes from a newer release.
        """
        what = "the saved file list"
        saved = schemas.parse(what, text)
        schemas.check_format("the JSON", saved, filelists.FORMAT, filelists.VERSION)
        schemas.check(what, saved, filelists.SavedFileList)
        names = tuple(saved["names"])
        classes = tuple(saved["classes"])
        labels = None if saved["labels"] is None else tuple(saved["labels"])
        if len(set(classes)) < len(classes):
            raise ValueError(schemas.damaged(what, "its classes must all differ"))
        if labels is not None and (len(labels) != len(names) or not set(labels) <= set(classes)):
            raise ValueError(schemas.damaged(what, "its labels must give one of its classes for each name"))
        return cls(saved["root"] if root is None else as_url(root), names, labels, classes)

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"FileList({shown(self.root)!r}, {len(self)} files{classes})"


def as_listed(files: FileList, index: int) -> tuple[int, str] | None:
    """Returns the size and the version that a listing saw of a remote file, if it was listed."""
    return files._listed.get(files.names[index])


def _shuffled(items: Sequence[Any], seed: int, purpose: str) -> list[Any]:
    key = keyed(checks.random_seed(seed), purpose.encode("utf-8", "backslashreplace").decode())
    return [items[i] for i in permute(np.arange(len(items)), len(items), key).tolist()]

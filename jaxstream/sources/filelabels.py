"""The labels of a list of files, and the rules that refuse labels which are not the classes that were meant."""

import contextlib
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxstream import checks, rules
from jaxstream.order.shares import split_ranges
from jaxstream.storage.addresses import is_remote, shown, split_query
from jaxstream.storage.client import Store
from jaxstream.storage.filerules import splits_in
from jaxstream.storage.kinds import clutter_among
from jaxstream.storage.listing import Listing

Label = str | int

# Folders of these names say what kind of file they hold, and not what the files show.
_KINDS_OF_FILE = {"images", "imgs", "img", "jpegimages", "audio", "wav", "wavs", "clips", "videos", "frames"}


def labels_of(paths: Iterable[str], by: str | re.Pattern[str] | Callable[[str], Label] | None) -> tuple[Label, ...]:
    """Returns each file's label. `by` is the argument of `FileList.labelled`."""

    def label(path: str) -> Label:
        if by is None:
            return _folder(path).rpartition("/")[2]
        if callable(by):
            return _as_label(f"the label of {shown(path)}", by(path))
        match = re.search(by, path.rpartition("/")[2])
        if not match:
            raise ValueError(f"the name of {shown(path)} does not match the label pattern {by!r}")
        return match[min(match.re.groups, 1)]

    labels = tuple(map(label, paths))
    if len({isinstance(value, str) for value in labels}) > 1:
        raise TypeError("labels must be all strings or all integers")
    return labels


def given_classes(classes: Iterable[Label], paths: Iterable[str], labels: Sequence[Label]) -> tuple[Label, ...]:
    """Returns the classes that a user gave, once they are known to hold each file's label once."""
    if isinstance(classes, str | set | frozenset):  # A set of strings has another order in each process.
        raise TypeError(f"classes must be a list of labels, in the order that numbers them, not {classes!r:.60}")
    counts = Counter(_as_label("a class", value) for value in classes)
    for value, count in counts.items():
        if count > 1:
            raise ValueError(f"classes holds {value!r} twice; give each label once")
    for path, label in zip(paths, labels, strict=True):
        if label not in counts:
            raise ValueError(
                f"{shown(path)} has the label {label!r}, which is not in classes, {reprlib.repr(list(counts))}; "
                "add it, or leave such files out with where()"
            )
    return tuple(counts)


def _as_label(name: str, value: Any) -> Label:
    return str(value) if isinstance(value, str) else checks.integer(name, value, -checks.LIMIT)


def _folder(path: str) -> str:
    return split_query(path)[0].rpartition("/")[0]


def check_folders(paths: Iterable[str], store: Store | None) -> None:
    """Refuses to take the names of the files' folders as the classes, where they would give the wrong numbers."""
    parents: dict[str, set[str]] = defaultdict(set)
    for folder in set(map(_folder, paths)):
        parent, _, label = folder.rpartition("/")
        parents[label].add(parent)
    for label, holders in parents.items():
        if len(parents) == 1 or label.lower() in _KINDS_OF_FILE:
            names = sorted({holder.rpartition("/")[2] for holder in holders})
            classes = [name for name in names if not any(splits_in(name))]
            if len(classes) > 1:
                rules.refuse(
                    "classes",
                    f"the files of {classes[0]}/{label} and {classes[1]}/{label} would all get the label {label!r}; "
                    'to label them by the folder above, use labelled(lambda path: path.split("/")[-3])',
                )
    holders = set().union(*parents.values())
    if len(holders) == 1:
        holder = holders.pop()
        if store or not is_remote(holder):
            with contextlib.suppress(PermissionError, FileNotFoundError):  # The user may see only this folder.
                _check_numbered_as_in_training(Listing(store or Store()), holder, set(parents))


def _check_numbered_as_in_training(listing: Listing, held_out: str, labels: set[str]) -> None:
    """Refuses the labels of a folder such as val/ if train/, beside it, gives one of them another number."""
    parent, _, name = held_out.rpartition("/")
    prefixes = {before for before, trains in splits_in(name) if not trains}
    if not prefixes or parent.endswith("/"):  # A bucket's name has no neighbours.
        return
    parent = listing.pinned(parent)

    def has_files(folder: str) -> bool:
        return any(not child.startswith(".") for child, _ in listing.children(folder))

    for sibling, is_folder in sorted(listing.children(parent)):
        if not (is_folder and any(trains and before in prefixes for before, trains in splits_in(sibling))):
            continue
        folders = {child for child, is_folder in listing.children(f"{parent}/{sibling}") if is_folder}
        folders = {child for child in folders if not (child.startswith(".") or clutter_among([f"{child}/file"]))}
        shared = labels & folders
        # A class whose files are there but not in the list was left out on purpose, and from both lists alike.
        lacking = {
            label
            for label in (folders - labels if shared else ())
            if not has_files(f"{parent}/{name}/{label}") and has_files(f"{parent}/{sibling}/{label}")
        }
        theirs = {label: number for number, label in enumerate(sorted(shared | lacking))}
        for number, label in enumerate(sorted(labels)):
            if theirs.get(label, number) != number or (shared and label not in theirs and number < len(theirs)):
                rules.refuse(
                    "classes",
                    f"{shown(held_out)} does not have the classes of {sibling!r} beside it, so the label {number} "
                    f"would be {label!r} here and {list(theirs)[number]!r} there; give both lists the same classes, "
                    "as in labelled(classes=train.classes)",
                )


def check_parts(labels: Sequence[Label], parts: list[list[int]], weights: list[float]) -> None:
    """Refuses a split in which a part lacks a label. `parts` holds the places of each part's files.

    A part may lack a label that is so rare that a split by label would give it none either.
    """
    counts = Counter(labels)
    shares = {count: split_ranges(count, weights) for count in set(counts.values())}
    for number, part in enumerate(parts):
        present = {labels[place] for place in part}
        for label, count in counts.items():
            if label not in present and len(shares[count][number]):
                rules.refuse(
                    "missing-labels",
                    f"part {number} of the split would have none of the {count} files labelled {label!r}; give "
                    'by="label" to split each label\'s files, or by="position" to split the list as it stands',
                )

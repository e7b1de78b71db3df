"""The rules that refuse a folder or a pattern whose files are not the data that it seems to be.

Each goes by the files' `names`, which are their paths under the folder where the search began.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from jaxstream import rules
from jaxstream.storage.addresses import shared_folder, shown, split_query
from jaxstream.storage.files import File
from jaxstream.storage.kinds import CODE, is_aside, looks_like
from jaxstream.storage.listing import Listing

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|val|valid|validation|dev|eval|test(?:ing)?|h[eo]ld[-_]?out)(?![a-z])", re.I
)
_MAP_RESULT = re.compile(r"(?:^|/)cache-[0-9a-f]{16}[^/]*\.arrow$")
_SHARD = re.compile(r"(?<!\d)(?P<number>\d{1,6})[-_]of[-_](?P<count>0\d{2,5}|\d{5,6})(?!\d)")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip")
_MOST_LOOKS = 16


def splits_in(name: str) -> Iterator[tuple[str, bool]]:
    """Yields, for each word in a name that stands for a split, the text before it and whether it is for training.

    >>> list(splits_in("c4-validation.00000.json")), list(splits_in("latest"))
    ([('c#-', False)], [])
    """
    for word in _SPLIT.finditer(name):
        yield re.sub(r"\d+", "#", name[: word.start()]).lower(), word["train"] is not None


def mixed_splits(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns a file or folder for training and a held-out one that lies beside it, if there are such.

    Only the top folder counts, unless every file belongs to a split, as in en/train.txt, en/test.txt and de/train.txt.
    """
    if not any("train" in name.lower() for name in names):
        return None
    data = [name for name in names if not name.lower().endswith(CODE)]
    if 2 * len(data) <= len(names):
        return None  # It is a tree of source code.
    top = shared_folder({name.rpartition("/")[0] for name in data})
    start = len(top) + 1 if top else 0
    all_levels = all(_SPLIT.search(name, start) for name in data)
    entries: dict[tuple[str, str], None] = {}
    for name in data:
        folder = name[:start]
        for part in name[start:].split("/")[: None if all_levels else 1]:
            entries[folder, part] = None
            folder += f"{part}/"
    seen: dict[tuple[str, str], dict[bool, str]] = defaultdict(dict)
    for folder, part in entries:
        for before, trains in splits_in(part):
            sides = seen[folder, before]
            sides.setdefault(trains, folder + part)
            if len(sides) == 2:
                return sides[True], sides[False]
    return None


def check_splits(path: str, names: Sequence[str]) -> None:
    """Refuses training files beside held-out ones, and the datasets library's files beside the results of its `map`."""
    mixed = mixed_splits(names)
    if mixed:
        rules.refuse(
            "mixed-splits",
            f"{path} holds {mixed[0]!r} beside {mixed[1]!r}, so held-out data would be read with the training data; "
            "give the folder or the files of one split, or a pattern such as *train*",
        )
    kinds = {bool(_MAP_RESULT.search(name)): name for name in names if name.endswith(".arrow")}
    if len(kinds) == 2:
        rules.refuse(
            "mixed-splits",
            f"{path} holds {kinds[False]!r} beside {kinds[True]!r}, which is another data set that `map` or `filter` "
            "made; give the files of one, or the Dataset itself",
        )


def check_shards(path: str, names: Sequence[str]) -> None:
    """Refuses files named like train-00001-of-00003 if one is missing that the folder or pattern would have held."""
    last = path.rpartition("/")[2]
    for shards in _series(names):
        missing = next((name for name in _missing(shards) if _would_match(name, shards[0].string, last)), None)
        if missing:
            rules.refuse(
                "missing-shards",
                f"{path} lacks {missing!r}, one of the {int(shards[0]['count'])} shards that its files' names count; "
                "fetch the rest or, to read only some, give a list of them or a range such as {00000..00003}",
            )


def _series(names: Iterable[str]) -> Iterator[list[re.Match[str]]]:
    """Yields the shards that are numbered together. Each folder has its own, unless no number comes twice."""
    series: dict[tuple[str, str], list[tuple[str, re.Match[str]]]] = defaultdict(list)
    for name in names:
        folder, _, last = name.rpartition("/")
        shard = _SHARD.search(last) if "of" in last else None
        if shard:
            series[last[: shard.start()], shard["count"]].append((folder, shard))
    for members in series.values():
        repeats = len({shard["number"] for _, shard in members}) < len(members)
        by_folder = defaultdict(list)
        for folder, shard in members:
            by_folder[folder if repeats else ""].append(shard)
        yield from by_folder.values()


def _missing(shards: list[re.Match[str]]) -> Iterator[str]:
    """Yields the names of the shards that a series lacks. It counts from 1 if it has a shard N of N."""
    model = shards[0]
    count = int(model["count"])
    present = {int(shard["number"]) for shard in shards}
    first = int(count in present and 0 not in present)
    for number in range(first, first + count):
        if number not in present:
            digits = str(number).zfill(len(model["number"]))
            yield model.string[: model.start("number")] + digits + model.string[model.end("number") :]


def _would_match(name: str, present: str, pattern: str) -> bool:
    """Returns whether the last part of a path lets a name through. One that a present file fails is a folder's."""
    return fnmatchcase(name, pattern) or not fnmatchcase(present, pattern)


def check_table_log(listing: Listing, root: str, names: Sequence[str]) -> None:
    """Refuses the Parquet files of a Delta, Hudi or Iceberg table, since only its log says which of them are live."""
    if not rules.applies("table-log"):
        return
    folders = {f"{root}/{name}".rpartition("/")[0] for name in names if name.lower().endswith(".parquet")}
    for folder in sorted({_PARTITIONS.sub("", folder) for folder in folders}):
        with contextlib.suppress(PermissionError):  # The user may be allowed to list only the data.
            kind = _table_kind(listing, folder)
            if kind:
                rules.refuse(
                    "table-log",
                    f"{shown(folder)} belongs to {kind} table, whose files also hold deleted and outdated rows; "
                    "export the table to Parquet, or give the list of its live files",
                )


def _table_kind(listing: Listing, folder: str) -> str | None:
    for log, kind in (("_delta_log", "a Delta"), (".hoodie", "a Hudi")):
        if (log, True) in listing.children(folder, log):
            return kind
    parent, _, name = folder.rpartition("/")
    if name != "data" or parent.endswith("/"):  # A bucket's name has no neighbours.
        return None
    return "an Iceberg" if any(".metadata.json" in name for name, _ in listing.children(f"{parent}/metadata")) else None


def check_skipped(files: list[File], others: list[File], wanted: Callable[[str], bool], ending: str) -> None:
    """Refuses to read `files` and pass over `others`, if one of those has a name or a start like the data's."""
    suspect = rules.applies("skipped-files") and _first_like_data(files, others, wanted)
    if suspect:
        rules.refuse(
            "skipped-files",
            f"{suspect.url} may be data, but would be passed over because it is not named {ending}; to read it, "
            "rename it or give a list of all the files, and to leave it out, give a pattern that does not match it",
        )


def _first_like_data(files: list[File], others: list[File], wanted: Callable[[str], bool]) -> File | None:
    urls = {file.url for file in files}
    by_form: dict[str, File] = {}  # Of files whose names differ only in their numbers, one stands for all.
    for file in others:
        url = split_query(file.url)[0]
        stem = url.rpartition(".")[0]
        if not file.size or is_aside(url) or (stem in urls and url.lower().endswith(_COMPRESSED)):
            continue
        if wanted(stem) and not url.lower().endswith(".json"):
            return file  # Such as b.jsonl.gz, b.bin.1 or b.parquet.incomplete.
        if url.lower().endswith(_COMPRESSED) and "." in stem.rpartition("/")[2]:
            continue  # Its name says that it holds another format.
        by_form.setdefault(re.sub(r"\d+", "#", url.rpartition("/")[2]), file)
    if not by_form:
        return None
    usual = looks_like(max(files, key=lambda file: file.size))
    largest = sorted(by_form.values(), key=lambda file: -file.size)[:_MOST_LOOKS]
    return next((file for file in largest if looks_like(file) == usual), None)

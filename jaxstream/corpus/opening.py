"""`open_tokens`: finds the files, and lets each format open its own."""

import logging
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.corpus.columns.opening import is_dataset, open_column
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.formats import native, token_formats
from jaxstream.corpus.shard import Delimiter, Even, Hints, Index, Shard
from jaxstream.corpus.tokens import Tokens
from jaxstream.storage.addresses import Paths, as_urls, is_remote, shown, shown_together, split_query
from jaxstream.storage.client import Store
from jaxstream.storage.files import CHECKED_WHOLE, DataError, File
from jaxstream.storage.kinds import without_clutter
from jaxstream.storage.listing import Listing
from jaxstream.storage.pool import each
from jaxstream.storage.recording import Include, recorded
from jaxstream.storage.remote import address_of

_FORMATS = token_formats()
_TOKEN_SUFFIXES = tuple(suffix for module in _FORMATS for suffix in module.SUFFIXES)
_COMPANION_SUFFIXES = (*(suffix for module in _FORMATS for suffix in module.COMPANIONS), ".json")
_TOKENS_BY_INDEX = {module.INDEX: module.SUFFIXES[0] for module in _FORMATS if hasattr(module, "INDEX")}
_USUAL = " or ".join(sorted(set(_TOKEN_SUFFIXES)))

# Opening checks this much up front, so that its cost has a bound. The rest is checked as it is read.
_CHECKED_FILES, _CHECKED_BYTES = 64, 16 << 20

log = logging.getLogger("jaxstream")


def open_tokens(
    paths: Paths,
    *,
    column: str | None = None,
    labels: str | None = None,
    dtype: Any = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    store: Store | None = None,
) -> Corpus:
    """Opens token files where they lie, on a disk or in an object store, and converts nothing.

    It reads the corpora that `prepare` and `write_tokens` make, the files of Megatron-LM, llm.c and datatrove, `.npy`
    files, and bare arrays with no header. With `column`, it reads ids from Parquet or Arrow files.

    Opening reads each manifest, or each file's header and the two ends of its index. Local files get a longer check,
    of up to 16 MiB of checksummed files and 16 MiB of indexes. The rest is checked as it is read. With `column`, the
    first opening makes one pass over the files, and keeps what it learns in the cache.

    Args:
        paths: A file, folder, glob, numbered pattern (`part-{000..127}.bin`) or URL, or a list of them. A folder or a
            glob is sorted, and a list keeps its order. With `column`, it may also be a Hugging Face `Dataset`.
        column: The column of a table in which each row holds one document's ids.
        labels: A column beside `column`, with a label for each id. A token whose label is -100 is not trained on.
            Every other label must equal its id.
        dtype: The type of the ids, such as `"uint16"`. Files with no header need it. Others must agree with it.
        eos_id: The id that ends a document. It marks the documents in files that have no index of them.
        bos_id: The id that starts a document. It marks them if `eos_id` is not given. With neither, and no index,
            each bare array is one document.
        store: How to reach URLs, and where to keep indexes.

    Returns:
        A corpus with the documents of all the files, in their order.

    Raises:
        FileNotFoundError: A path does not exist, or a pattern matches nothing.
        DataError: A file is damaged, is not a token file, or disagrees with the arguments.

    Examples:
        >>> np.array([5, 6, 2, 7, 2], np.uint16).tofile(folder / "train.bin")
        >>> corpus = js.open_tokens(folder / "train.bin", dtype="uint16", eos_id=2)
        >>> [document.tolist() for document in corpus]
        [[5, 6, 2], [7, 2]]
    """
    store, ids = store or Store(), _special_ids(eos_id, bos_id)
    if (column, labels) != (None, None) or is_dataset(paths):
        return Corpus(open_column(paths, column, labels, dtype, ids, store))
    tokens = _open(paths, dtype, ids, store, checked=True)
    _check_some(tokens)
    return Corpus(tokens)


def _special_ids(eos_id: int | None, bos_id: int | None) -> dict[str, int | None]:
    return {"eos_id": checks.token_id("eos_id", eos_id), "bos_id": checks.token_id("bos_id", bos_id), "pad_id": None}


def _check_some(tokens: Tokens) -> None:
    local = [file for file in tokens.content.files if not file.remote]
    for file in local:
        if file.checksums:
            file.check_size()
    spent = np.cumsum([min(file.size, CHECKED_WHOLE) for file in local[:_CHECKED_FILES]])
    for file in local[: np.searchsorted(spent, _CHECKED_BYTES)]:
        file.check()
    # In a store each check is a request, so one shard stands for all.
    sample = next((shard.files for shard in tokens.shards if shard.tokens.file.remote), [])
    each(lambda file: file.check(), sample, concurrent=True)
    budget = _CHECKED_BYTES
    for index in filter(None, map(_index_to_check, tokens.shards)):
        if not index.file.remote and (budget := budget - index.file.size - (1 << 16)) > 0:
            index.check_all()


def _index_to_check(shard: Shard) -> Index | None:
    """The shard's index, if it is stored with no checksum and can be read in part."""
    index = shard.index
    return None if index is None or isinstance(index, Even) or index.file.checksums or not index.knows_count else index


def _check_ends(shard: Shard) -> None:
    try:
        if index := _index_to_check(shard):
            index.check_ends()
    except DataError as error:
        raise DataError(f"{error} (or {shard.tokens.file.url} is truncated)") from None


def open_unchecked(
    paths: Paths,
    dtype: Any,
    eos_id: int | None,
    bos_id: int | None,
    store: Store,
    column: str | None = None,
    labels: str | None = None,
) -> Tokens:
    """For `verify`, which reads everything afresh and lists the faults itself."""
    ids = _special_ids(eos_id, bos_id)
    if (column, labels) != (None, None):
        return open_column(paths, column, labels, dtype, ids, store)
    return _open(paths, dtype, ids, store, checked=False)


def _open(paths: Paths, dtype: Any, ids: dict[str, int | None], store: Store, *, checked: bool) -> Tokens:
    if dtype is not None and ((dtype := np.dtype(dtype)).kind not in "iu" or not dtype.isnative):
        raise ValueError(f"dtype is {dtype}; tokens must be little-endian integers, such as 'uint16'")
    listing = Listing(store)
    given = listing.addresses(_without_companions(as_urls(paths)))
    marker = ids["bos_id"] if ids["eos_id"] is None else ids["eos_id"]
    delimiter = None if marker is None else Delimiter(marker, leads=ids["eos_id"] is None)
    remote = any(map(is_remote, given))
    found = [entry for entries in each(lambda url: _find(url, listing), given, concurrent=remote) for entry in entries]

    def shards_of(include: Include, entry: tuple[File, dict[str, Any] | None]) -> list[Shard]:
        file, manifest = entry
        if manifest is not None:
            return native.open_shards(address_of(file), manifest, store)

        def beside(url: str) -> File | None:
            if neighbour := _beside(listing, file, url):
                include(neighbour)
            return neighbour

        shard = _open_shard(file, Hints(dtype, delimiter, beside))
        if checked:
            _check_ends(shard)
        return [shard]

    def all_shards(include: Include) -> list[Shard]:
        return [shard for opened in each(partial(shards_of, include), found, concurrent=remote) for shard in opened]

    foreign = [file for file, manifest in found if manifest is None and checked]
    shards = recorded(f"opening {dtype} {delimiter}", foreign, store, all_shards)
    manifests = [(file, manifest) for file, manifest in found if manifest is not None]
    for file, manifest in manifests:
        for name in native.SPECIAL_IDS:
            if None not in (ids[name], manifest[name]) and ids[name] != manifest[name]:
                raise DataError(f"{name} is {ids[name]}, but {file.url} has {manifest[name]}")
            ids[name] = manifest[name] if ids[name] is None else ids[name]
    for shard in shards:
        _check_delimiter(shard)
    notes: dict[str, Any] = {
        "manifests": [(address_of(file), {**manifest, "shards": None}) for file, manifest in manifests],
        "store": store,
    }
    skipped = ("skipped_empty", "skipped_missing")
    notes["skipped_empty"] = any(saved.get("prepared", {}).get(name) for _, saved in manifests for name in skipped)
    return Tokens(shown_together(given), shards, ids, notes)


def _stem(url: str, suffixes: tuple[str, ...]) -> str | None:
    return next((url[: -len(suffix)] for suffix in suffixes if url.lower().endswith(suffix)), None)


def _without_companions(urls: list[str]) -> list[str]:
    """A shell's glob lists each index beside its tokens, and the pair must count once."""
    stems = {_stem(url, _TOKEN_SUFFIXES) for url in urls} - {None}
    return [url for url in urls if _stem(url, _COMPANION_SUFFIXES) not in stems]


def _check_delimiter(shard: Shard) -> None:
    if shard.delimiter and shard.index is None and shard.delimiter.id > np.iinfo(shard.tokens.dtype).max:
        url, dtype = shard.tokens.file.url, shard.tokens.dtype
        raise DataError(f"the delimiter {shard.delimiter.id} cannot occur in {url}, read as {dtype}")


def _beside(listing: Listing, file: File, url: str) -> File | None:
    """The file at `url`, in the folder of `file`. An address with a query, as a signed one has, has no neighbours."""
    path, query = split_query(address_of(file))
    return None if query else listing.file(f"{path.rpartition('/')[0]}/{url.rpartition('/')[2]}", guess=True)


def _open_shard(file: File, hints: Hints) -> Shard:
    head = file.head()
    shard = next(filter(None, (module.open_shard(file, head, hints) for module in _FORMATS)))
    if hints.dtype is not None and hints.dtype != shard.tokens.dtype:
        raise DataError(f"dtype is {hints.dtype}, but {file.url} says that it holds {shard.tokens.dtype}")
    return shard


def _indexed_by(url: str) -> str | None:
    """The token file, if `url` is an index that cannot do without it. Its ending takes the index's letter case."""
    for index, tokens in _TOKENS_BY_INDEX.items():
        if url.lower().endswith(index):
            return url[: -len(index)] + (tokens.upper() if url[-len(index) :].isupper() else tokens)
    return None


def _check_paired(index: File, urls: set[str], listing: Listing) -> None:
    """Refuses an index whose token file is missing, since the corpus would be short without a word."""
    if tokens := _indexed_by(index.url):
        stem, _, suffix = tokens.rpartition(".")
        lower, upper = f"{stem}.{suffix.lower()}", f"{stem}.{suffix.upper()}"
        if lower not in urls and not _beside(listing, index, upper):
            raise DataError(f"{lower} is missing")


def _find(url: str, listing: Listing) -> list[tuple[File, dict[str, Any] | None]]:
    """The token files and our manifests at one path, each manifest with its content."""
    url = _indexed_by(url) or url
    try:
        root, files = listing.expand(url, native.MANIFEST)
    except (FileNotFoundError, PermissionError):
        by_stem = (listing.file(url + suffix, guess=True) for suffix in _TOKENS_BY_INDEX.values())
        if split_query(url)[1] or not (file := next(filter(None, by_stem), None)):
            raise
        return [(file, None)]
    listed = [file for file in files if file.url.endswith(f"/{native.MANIFEST}")]
    manifests = {file.url.rpartition("/")[0]: native.read_manifest(file) for file in listed}
    if listed == files and not any(manifests.values()):
        root, files = listing.expand(url)  # Another program's manifest.
    root, url = shown(root), shown(url)
    files = without_clutter(root, files)
    # Files with other endings are tokens only when they were named, and none has a usual ending.
    usual = root == url or any(file.url.lower().endswith(_TOKEN_SUFFIXES) for file in files)
    urls = {file.url for file in files}
    found: list[tuple[File, dict[str, Any] | None]] = []
    passed = []
    for file in files:
        folder, _, name = file.url.rpartition("/")
        if manifests.get(folder):
            found += [(file, manifests[folder])] if name == native.MANIFEST else []
        elif native.SHARD_NAME.fullmatch(name):
            raise DataError(
                f"{file.url} is part of a jaxstream corpus: open its folder. If that has no {native.MANIFEST}, "
                "it was never finished; write or prepare it again"
            )
        elif name.lower().endswith(_COMPANION_SUFFIXES):
            if root == url:
                _check_paired(file, urls, listing)
        elif name.lower().endswith(_TOKEN_SUFFIXES) or not usual:
            found.append((file, None))
        else:
            passed.append(file.url)
    if not found:
        raise DataError(
            f"{url} holds no corpus: no {native.MANIFEST}, and no {_USUAL} file. "
            "For Parquet or Arrow files, pass column="
        )
    if passed:
        log.warning("passed over %d file(s) not named %s, such as %r", len(passed), _USUAL, passed[0])
    if {"train.bin", "val.bin"} <= {file.url.rpartition("/")[2] for file, _ in found}:
        log.warning("%s holds both train.bin and val.bin, and both are opened; name one to keep them apart", url)
    return found

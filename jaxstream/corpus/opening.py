"""`open_tokens`: lets each format open its own files, and checks what can be checked quickly."""

from functools import partial
from typing import Any, Literal

import numpy as np

from jaxstream import checks, rules
from jaxstream.corpus.columns.assembly import is_dataset, open_column
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.formats import native, token_formats
from jaxstream.corpus.meanings import first_clash
from jaxstream.corpus.shard import Delimiter, Hints, Index, Shard
from jaxstream.corpus.tokenfiles import TokenFiles
from jaxstream.corpus.tokens import Tokens
from jaxstream.storage.addresses import Paths, shown
from jaxstream.storage.client import Store
from jaxstream.storage.files import CHECKED_WHOLE, DataError, File
from jaxstream.storage.folder import Folder
from jaxstream.storage.pool import each
from jaxstream.storage.recording import Include, recorded

_FORMATS = token_formats()

# Opening checks this much up front, so that its cost has a bound. The rest is checked as it is read.
_CHECKED_FILES = 64
_CHECKED_BYTES = 16 << 20


def open_tokens(
    paths: Paths,
    *,
    column: str | None = None,
    labels: str | Literal[False] | None = None,
    dtype: Any = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    store: Store | None = None,
) -> Corpus:
    """Opens token files where they lie, on a disk or in an object store, and converts nothing.

    It reads the corpora that `prepare` and `write_tokens` make, the files of Megatron-LM, llm.c and datatrove, `.npy`
    files, and bare arrays with no header. With `column`, it reads ids from tables, such as Parquet or Arrow files.

    Opening reads each manifest, or each file's header and the two ends of its index. Local files get a longer check,
    of up to 16 MiB of checksummed files and 16 MiB of indexes. The rest is checked as it is read. With `column`, the
    first opening makes one pass over the files, and keeps what it learns in the cache.

    Documents that an id marks may run on from one file into the next. Windows and packing in blocks find those marks as
    they read, and anything else that needs the documents first scans all the tokens. A datatrove `.ds.loss` file is a
    loss mask, and Dolma's `.csv.gz` gives the documents.

    With `column`, uncompressed Arrow files are read in place, and so is a `Dataset` on disk that was not filtered,
    shuffled, sliced or renamed. Other ids are copied to the cache, which takes up to 4 bytes a token, 1 more for a loss
    mask, and 8 a document. A token is trained on if all the columns of labels agree. Beside `chosen_input_ids`, they
    are called `chosen_labels` and so on.

    If a local file is overwritten in place, any step that is read more than a second later raises `DataError`. Within
    that second a step may hold the new bytes, or the process may die of SIGBUS. It does no harm to remove a file that
    has been read from, or to rename another over it.

    Args:
        paths: A file, folder, glob, numbered pattern (`part-{000..127}.bin`) or URL, or a list of them. A folder or a
            glob is sorted, and a list keeps its order. With `column`, it may also be a Hugging Face `Dataset`.
        column: The column of a table in which each row holds one document's ids.
        labels: A column beside `column` that says which tokens are trained on: each label is its token's id, or -100.
            By default the columns `labels`, `completion_mask`, `assistant_masks` and `attention_mask` are used where
            they line up with the ids. False ignores them.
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
        ValueError: A folder holds training files beside held-out ones, or the corpora have clashing tokenizers.

    Examples:
        >>> np.array([5, 6, 2, 7, 2], np.uint16).tofile(folder / "train.bin")
        >>> corpus = js.open_tokens(folder / "train.bin", dtype="uint16", eos_id=2)
        >>> [document.tolist() for document in corpus]
        [[5, 6, 2], [7, 2]]
    """
    store = store or Store()
    ids = _special_ids(eos_id, bos_id)
    if column is not None or labels or is_dataset(paths):
        return Corpus(open_column(paths, column, labels, dtype, ids, store))
    tokens = _open(paths, dtype, ids, store, checked=True)
    _check_some(tokens)
    return Corpus(tokens)


def open_unchecked(
    paths: Paths,
    dtype: Any,
    eos_id: int | None,
    bos_id: int | None,
    store: Store,
    column: str | None = None,
    labels: str | Literal[False] | None = None,
) -> Tokens:
    """Opens files for `verify`, which reads everything afresh and lists the faults itself. Nothing trains on them."""
    ids = _special_ids(eos_id, bos_id)
    with rules.allow("mixed-splits", "tokenizers"):
        if column is not None or labels:
            return open_column(paths, column, labels, dtype, ids, store)
        return _open(paths, dtype, ids, store, checked=False)


def _special_ids(eos_id: int | None, bos_id: int | None) -> dict[str, int | None]:
    return {"eos_id": checks.token_id("eos_id", eos_id), "bos_id": checks.token_id("bos_id", bos_id), "pad_id": None}


def _open(paths: Paths, dtype: Any, ids: dict[str, int | None], store: Store, *, checked: bool) -> Tokens:
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype.kind not in "iu" or not dtype.isnative:
            raise ValueError(f"dtype is {dtype}; tokens must be little-endian integers, such as 'uint16'")
    delimiter = _delimiter(ids)
    found = TokenFiles(paths, store)
    ours = {
        file: native.open_folder(Folder(file.address.rpartition("/")[0], store), found.manifests[file])
        for file in found.files
        if file in found.manifests
    }

    def shards_of(include: Include, file: File) -> list[Shard]:
        if file in ours:
            return ours[file][1]

        def beside(url: str) -> File | None:
            neighbour = found.beside(file, url)
            if neighbour:
                include(neighbour)
            return neighbour

        shard = _open_shard(file, Hints(dtype, delimiter, beside))
        if checked:
            _check_ends(shard)
        return [shard]

    def all_shards(include: Include) -> list[Shard]:
        opened = each(partial(shards_of, include), found.files, concurrent=any(file.remote for file in foreign))
        return [shard for shards in opened for shard in shards]

    foreign = [file for file in found.files if file not in ours]
    shards = recorded(f"opening {dtype} {delimiter and delimiter.label}", foreign if checked else [], store, all_shards)
    for file in ours:
        _adopt_ids(ids, file, found.manifests[file])
    folders = [ours[file][0] for file in found.files if file in ours]
    if rules.applies("tokenizers"):
        clash = first_clash((shown(corpus.folder.url), corpus) for corpus in folders)
        if clash:
            rules.refuse("tokenizers", clash)
    return Tokens(found.name, shards, ids, store, folders=folders)


def _delimiter(ids: dict[str, int | None]) -> Delimiter | None:
    if ids["eos_id"] is not None:
        return Delimiter(ids["eos_id"])
    return None if ids["bos_id"] is None else Delimiter(ids["bos_id"], leads=True)


def _adopt_ids(ids: dict[str, int | None], file: File, manifest: dict[str, Any]) -> None:
    """Fills in the special ids that a manifest knows, which must agree with those that are known already."""
    for name, id in ids.items():
        if id is None:
            ids[name] = manifest[name]
        elif manifest[name] not in (None, id):
            raise DataError(f"{name} is {id}, but {file.url} has {manifest[name]}")


def _open_shard(file: File, hints: Hints) -> Shard:
    head = file.head()
    shard = next(filter(None, (module.open_shard(file, head, hints) for module in _FORMATS)))
    dtype = shard.tokens.dtype
    if hints.dtype is not None and hints.dtype != dtype:
        raise DataError(f"dtype is {hints.dtype}, but {file.url} says that it holds {dtype}")
    if shard.delimiter and shard.by_delimiter and shard.delimiter.id > np.iinfo(dtype).max:
        raise DataError(f"the delimiter {shard.delimiter.id} cannot occur in {file.url}, read as {dtype}")
    return shard


def _index_to_check(shard: Shard) -> Index | None:
    """Returns the shard's index, if it is stored with no checksum and can be read in part."""
    index = shard.index
    return None if index is None or index.file.checksums or index.needs_pass else index


def _check_ends(shard: Shard) -> None:
    index = _index_to_check(shard)
    try:
        if index:
            index.check_ends()
    except DataError as error:
        raise DataError(f"{error} (or {shard.tokens.url} is truncated)") from None


def _check_some(tokens: Tokens) -> None:
    local = [file for file in tokens.content.files if not file.remote]
    for file in local:
        if file.checksums:
            file.check_size()
    spent = np.cumsum([min(file.size, CHECKED_WHOLE) for file in local[:_CHECKED_FILES]])
    for file in local[: np.searchsorted(spent, _CHECKED_BYTES)]:
        file.check()
    # In a store each check is a request, so one shard stands for all.
    sample = next((shard.files for shard in tokens.shards if shard.tokens.remote), [])
    each(lambda file: file.check(), sample, concurrent=True)
    budget = _CHECKED_BYTES
    for index in filter(None, map(_index_to_check, tokens.shards)):
        if not index.remote:
            budget -= index.file.size + (1 << 16)
            if budget > 0:
                index.check_all()

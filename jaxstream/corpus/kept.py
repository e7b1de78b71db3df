"""Fields of each record that `prepare` keeps beside the tokens. docs/appendix.md has the layout."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from jaxstream.checks import Array
from jaxstream.corpus.formats.native import CorpusFolder
from jaxstream.corpus.tokens import Tokens
from jaxstream.saved import manifests, schemas
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import DataError
from jaxstream.storage.folder import Folder
from jaxstream.storage.pool import each

PART_DOCUMENTS = 1 << 16


class KeptWriter:
    """Writes one task's values, a part at a time. `parts` are their entries in the manifest."""

    def __init__(self, folder: Folder, task: int, names: Sequence[str]) -> None:
        self._folder = folder
        self._task = task
        self._held: dict[str, list[Any]] = {name: [] for name in names}
        self.parts: list[dict[str, Any]] = []

    def add(self, columns: Mapping[str, list[Any]]) -> None:
        for name, held in self._held.items():
            held += columns[name]
        while self._count >= PART_DOCUMENTS:
            self.flush()

    @property
    def _count(self) -> int:
        return len(next(iter(self._held.values()), ()))

    def flush(self) -> None:
        count = min(self._count, PART_DOCUMENTS)
        if count:
            files = {name: self._write(name, held[:count]) for name, held in self._held.items()}
            self.parts.append({"documents": count, "files": files})
            self._held = {name: held[count:] for name, held in self._held.items()}

    def _write(self, field: str, values: list[Any]) -> dict[str, str]:
        try:
            data = _as_json(values)
        except (TypeError, RecursionError) as error:
            raise DataError(f"the field {field!r} cannot be kept ({error}); make it a string") from None
        whole = hashlib.sha256(data).hexdigest()
        name = f"{self._task:05d}-{len(self.parts):03d}-{whole[:12]}.kept.json"
        self._folder.write(name, data)
        return {"name": name, "sha256": whole}


def _as_json(values: list[Any]) -> bytes:
    def as_text(value: Any) -> str:
        return value.hex() if isinstance(value, bytes) else str(value)

    try:
        return orjson.dumps(values, as_text)
    except TypeError:  # orjson writes no integer of more than 64 bits.
        return orjson.dumps(_with_digits(values), as_text)


def _with_digits(value: Any) -> Any:
    """Returns the value with each integer in it already written as JSON."""
    if isinstance(value, list):
        return [_with_digits(member) for member in value]
    if isinstance(value, dict):
        return {key: _with_digits(member) for key, member in value.items()}
    return orjson.Fragment(str(value)) if type(value) is int else value


def section(names: Sequence[str], parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the manifest's entry `kept`."""
    return {"format": manifests.KEPT_FORMAT, "version": manifests.KEPT_VERSION, "fields": list(names), "parts": parts}


def file_names(parts: list[dict[str, Any]]) -> set[str]:
    return {file["name"] for part in parts for file in part["files"].values()}


class _StoredPart(NamedTuple):
    """The kept fields of some consecutive documents, with a file for each field."""

    folder: Folder
    documents: int
    files: dict[str, manifests.KeptFile]

    def values(self, field: str) -> list[Any]:
        file = self.files[field]
        where = shown(self.folder.path(file["name"]))
        data = self.folder.read(file["name"])
        if data is None:
            raise DataError(f"{where} is missing")
        # orjson would read an integer of more than 64 bits as a float.
        values = msgspec.json.decode(data) if hashlib.sha256(data).hexdigest() == file["sha256"] else None
        if values is None or len(values) != self.documents:
            raise DataError(f"{where} is damaged or was replaced: it is not the manifest's")
        return values


def _stored_parts(corpus: CorpusFolder) -> list[_StoredPart]:
    listed: Any = corpus.manifest["kept"]
    what = f"the list of kept fields in {shown(corpus.folder.path(manifests.FILE_NAME))}"
    schemas.check_format(what, listed, manifests.KEPT_FORMAT, manifests.KEPT_VERSION)
    schemas.check(what, listed, manifests.KeptSection, DataError)
    parts = []
    for number, part in enumerate(listed["parts"]):
        for field in listed["fields"]:
            if field not in part["files"]:
                raise DataError(schemas.damaged(what, f"parts[{number}].files.{field} is missing"))
        files = {field: part["files"][field] for field in listed["fields"]}
        parts.append(_StoredPart(corpus.folder, part["documents"], files))
    if sum(part.documents for part in parts) != corpus.manifest["documents"]:
        raise DataError(schemas.damaged(what, f"its parts do not add up to {corpus.manifest['documents']} documents"))
    return parts


class Kept(Mapping[str, Array]):
    """What `Corpus.kept` gives: for each field, an array with a value for each document, read when asked for."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._last_read: dict[int, dict[str, list[Any]]] = {}

    @cached_property
    def _names(self) -> list[str]:
        """The fields that every shard has, where several corpora were opened as one."""
        if any(shard.format != "jaxstream" for shard in self._tokens.shards):
            return []
        listed = [manifest.get("kept", {}).get("fields", []) for manifest in self._tokens.manifests]
        return [name for first in listed[:1] for name in first if all(name in other for other in listed)]

    @cached_property
    def _parts(self) -> list[_StoredPart]:
        return [part for corpus in self._tokens.folders if "kept" in corpus.manifest for part in _stored_parts(corpus)]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(part.documents for part in self._parts)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(f"{name!r} is not among the corpus's kept fields, {self._names}; name it in prepare's keep")
        whole = _joined(each(lambda part: _as_array(part.values(name)), self._parts, concurrent=len(self._parts) > 1))
        return whole[self._tokens.documents.in_whole(np.arange(len(self._tokens)))]

    def at(self, token: int) -> dict[str, Any]:
        """Returns the values of the document that holds this token of the corpus. Only its own part is read."""
        if not self._names:
            return {}
        documents = self._tokens.documents
        document = int(documents.whole.locate(documents.on_tape(np.array([token]), np.array([1]))[1])[0])
        number = bisect.bisect_right(self._starts, document) - 1
        fields = self._last_read.get(number) or {name: self._parts[number].values(name) for name in self._names}
        self._last_read = {number: fields}
        return {name: values[document - self._starts[number]] for name, values in fields.items()}

    def _files(self) -> list[tuple[_StoredPart, str]]:
        return [(part, field) for part in self._parts for field in part.files]

    @property
    def file_count(self) -> int:
        return len(self._files())

    def problems(self) -> Iterator[str]:
        """Yields a message for each damaged file."""
        for part, field in self._files():
            try:
                part.values(field)
            except (DataError, OSError) as error:
                yield str(error)

    def __repr__(self) -> str:
        return f"Kept({self._names})"


def _as_array(values: list[Any]) -> Array:
    """Returns the values in the narrowest type that changes no value."""
    kinds = set(map(type, values))
    if kinds == {bool}:
        return np.array(values, bool)
    if kinds == {int}:
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max:
                return np.array(values, dtype)
    if kinds <= {int, float, type(None)} and all(abs(value) <= 2**53 for value in values if type(value) is int):
        return np.array(values, np.float64)
    if kinds <= {str, type(None)}:
        return np.array(values, np.dtypes.StringDType(na_object=None))
    return np.fromiter(values, object, len(values))


def _joined(parts: list[Array]) -> Array:
    """Returns what `_as_array` would give for all the values, wherever the parts end."""
    if len({part.dtype for part in parts}) == 1:
        return np.concatenate(parts)
    return _as_array([None if value != value else value for part in parts for value in part.tolist()])

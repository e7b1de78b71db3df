"""Fields of each record that `prepare` keeps beside the tokens. docs/formats.md has the layout."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson

from jaxstream import stored
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import DataError
from jaxstream.storage.folder import Folder
from jaxstream.storage.pool import each

FORMAT, VERSION = "jaxstream-kept", 1
PART_NAME = re.compile(r"\d{5,}-\d{3,}-[0-9a-f]{12}\.kept\.json")
PART_DOCUMENTS = 1 << 16


class KeptWriter:
    """Writes one task's values, a part at a time. `parts` are their entries in the manifest."""

    def __init__(self, folder: Folder, task: int, names: Sequence[str]) -> None:
        self._folder, self._task = folder, task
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
        if count := min(self._count, PART_DOCUMENTS):
            files = {name: self._write(name, held[:count]) for name, held in self._held.items()}
            self.parts.append({"documents": count, "files": files})
            self._held = {name: held[count:] for name, held in self._held.items()}

    def _write(self, field: str, values: list[Any]) -> dict[str, str]:
        try:
            data = orjson.dumps(values, lambda value: value.hex() if isinstance(value, bytes) else str(value))
        except TypeError as error:
            raise DataError(f"the field {field!r} cannot be kept ({error}); make it a string") from None
        whole = hashlib.sha256(data).hexdigest()
        name = f"{self._task:05d}-{len(self.parts):03d}-{whole[:12]}.kept.json"
        self._folder.write(name, data)
        return {"name": name, "sha256": whole}


def section(names: Sequence[str], parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's entry `kept`."""
    return {"format": FORMAT, "version": VERSION, "fields": list(names), "parts": parts}


def file_names(parts: list[dict[str, Any]]) -> set[str]:
    return {file["name"] for part in parts for file in part["files"].values()}


class _Part(NamedTuple):
    folder: Folder
    documents: int
    files: dict[str, tuple[str, str]]

    def values(self, field: str) -> list[Any]:
        name, sha256 = self.files[field]
        if (data := self.folder.read(name)) is None:
            raise DataError(f"{shown(self.folder.path(name))} is missing")
        if hashlib.sha256(data).hexdigest() != sha256 or len(values := orjson.loads(data)) != self.documents:
            raise DataError(f"{shown(self.folder.path(name))} is damaged or was replaced: it is not the manifest's")
        return values


def _parts(folder: Folder, manifest: dict[str, Any]) -> list[_Part]:
    listed, what = manifest["kept"], f"the list of kept fields in {shown(folder.path('manifest.json'))}"
    stored.check_format(what, listed, FORMAT, VERSION)
    try:
        files = {field: {"name": PART_NAME, "sha256": str} for field in listed.get("fields", ())}
        stored.check_shape(what, listed, {"fields": list, "parts": [{"documents": stored.COUNT, "files": files}]})
    except ValueError as error:
        raise DataError(str(error)) from None
    if sum(part["documents"] for part in listed["parts"]) != manifest["documents"]:
        raise DataError(stored.damaged(what, f"its parts do not add up to {manifest['documents']} documents"))
    return [
        _Part(folder, part["documents"], {f: (part["files"][f]["name"], part["files"][f]["sha256"]) for f in files})
        for part in listed["parts"]
    ]


class Kept(Mapping[str, Array]):
    """What `Corpus.kept` gives: for each field, an array with a value for each document, read when asked for."""

    def __init__(self, tokens: Tokens, numbers: Callable[[], Array] | None = None) -> None:
        """`numbers` gives the documents of a view, as the whole corpus numbers them."""
        listed, store = tokens.notes["manifests"], tokens.store
        self._tokens, self._numbers = tokens, numbers
        self._manifests = [(Folder(url.rpartition("/")[0], store), manifest) for url, manifest in listed]
        self._last: tuple[int, dict[str, list[Any]]] = -1, {}

    @cached_property
    def _names(self) -> list[str]:
        """Those that every shard has, where several corpora were opened as one."""
        if any(shard.format != "jaxstream" for shard in self._tokens.shards):
            return []
        listed = [manifest.get("kept", {}).get("fields", []) for _, manifest in self._manifests]
        return [name for first in listed[:1] for name in first if all(name in other for other in listed)]

    @cached_property
    def _parts(self) -> list[_Part]:
        return [part for folder, manifest in self._manifests for part in _parts(folder, manifest)]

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
        return whole if self._numbers is None else whole[self._numbers()]

    def at(self, token: int) -> dict[str, Any]:
        """The values of the document that holds this token of the corpus. Only its own part is read."""
        if not self._names:
            return {}
        documents = self._tokens.documents
        document = int(documents.whole.locate(documents.on_tape(np.array([token]), np.array([1]))[1])[0])
        number = bisect.bisect_right(self._starts, document) - 1
        if (last := self._last)[0] != number:
            self._last = last = number, {name: self._parts[number].values(name) for name in self._names}
        return {name: values[document - self._starts[number]] for name, values in last[1].items()}

    def _files(self) -> list[tuple[_Part, str]]:
        parts = (
            part for folder, manifest in self._manifests if "kept" in manifest for part in _parts(folder, manifest)
        )
        return [(part, field) for part in parts for field in part.files]

    @property
    def file_count(self) -> int:
        return len(self._files())

    def problems(self) -> Iterator[str]:
        """A message for each damaged file."""
        for part, field in self._files():
            try:
                part.values(field)
            except (DataError, OSError) as error:
                yield str(error)

    def __repr__(self) -> str:
        return f"Kept({self._names})"


def _as_array(values: list[Any]) -> Array:
    """In the narrowest kind that changes no value."""
    kinds = set(map(type, values))
    if kinds == {bool}:
        return np.array(values, bool)
    if kinds == {int} and (max(values) < 2**63 or min(values) >= 0):
        return np.array(values, np.int64 if max(values) < 2**63 else np.uint64)
    if kinds <= {int, float, type(None)} and all(abs(value) <= 2**53 for value in values if type(value) is int):
        return np.array(values, np.float64)
    if kinds <= {str, type(None)}:
        return np.array(values, np.dtypes.StringDType(na_object=None))
    return np.fromiter(values, object, len(values))


def _joined(parts: list[Array]) -> Array:
    """As `_as_array` of all the values, wherever the parts end."""
    if len({part.dtype for part in parts}) == 1:
        return np.concatenate(parts)
    return _as_array([None if value != value else value for part in parts for value in part.tolist()])

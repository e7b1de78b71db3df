"""JSON Lines. A record is the value on a line, and a blank line is no record."""

import codecs
import json
import re
from array import array
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import detached
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options, Source
from jaxstream.sources.spans import Spans
from jaxstream.storage.files import DataError, File

NAMES, SUFFIX = re.compile(r"\.(jsonl|ndjson)(\.(gz|bz2|xz|zstd?|lz4))?(\?|$)", re.IGNORECASE), ".jsonl"

_LONGEST, _CHUNK = 1 << 28, 4 << 20
_ABSENT = object()


def open_records(files: list[File], options: Options) -> Source:
    return JsonLines(files, options)


def _parsed(line: bytes) -> Any:
    """Python's own parser, since orjson refuses the NaN that Python writes, and turns long integers into floats."""
    try:
        return json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except json.JSONDecodeError as error:
        cause = "its lines end in a bare CR, and must end in LF" if b"\r" in line.strip() else error.msg
        raise ValueError(f"it is not one JSON value ({cause}, at character {error.pos + 1})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (byte {error.start + 1})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        raise ValueError("it has a number of thousands of digits") from None


def _opens_an_array(line: bytes, records: int) -> bool:
    """Whether a file with this first line is one JSON array of objects, on one line or on many."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\[\s*(\{|$)", line)) and (records == 1 or b"]" not in line)


def _member(value: Any, name: str) -> Any:
    """The value of a key, or of a nested one named as `a.b` or `a/b`."""
    if not isinstance(value, dict):
        return _ABSENT
    if name in value:
        return value[name]
    inner = (_member(value.get(name[: mark.start()]), name[mark.end() :]) for mark in re.finditer("[./]", name))
    return next((found for found in inner if found is not _ABSENT), _ABSENT)


class JsonLines(Spans):
    """The pass parses each file's first and last record, which finds a file that is truncated or is something else."""

    KIND = "a JSON Lines file"

    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        if file.size:
            self.check_kind(file)
        edges, at, stop, number = array("q"), 0, 0, 0
        ends: dict[str, tuple[int, int, int, bytes]] = {}  # Each one's record, byte, line number and line.
        with file.open(_CHUNK) as stream:
            while line := stream.readline(_LONGEST + 1):
                number += 1
                if len(line) > _LONGEST:
                    raise self.broken(file, len(edges), at, f"line {number} is longer than {_LONGEST >> 20} MiB")
                if line[0] == 0x7B or line.removeprefix(codecs.BOM_UTF8).strip():  # A "{" is far quicker to see.
                    ends["last" if edges else "first"] = len(edges), at, number, line
                    edges.append(at)
                    stop = at + len(line)
                at += len(line)
                if not number % 1024:
                    progress(at)
        for record, byte, number, line in ends.values():
            if not record and _opens_an_array(line, len(edges)):
                raise DataError(f"{file.url} is one JSON array, not JSON Lines; convert it, as with `jq -c '.[]'`")
            try:
                _parsed(line)
            except ValueError as error:
                raise self.broken(file, record, byte, f"on line {number}, {error}") from None
        return np.append(edges, stop), {}

    def decode(self, data: memoryview, index: int) -> Any:
        record = _parsed(bytes(data).partition(b"\n")[0])
        columns, fills = self.options.columns, self.options.fills
        if not (columns or fills):
            return record
        chosen = {} if columns or not isinstance(record, dict) else record
        for name in columns or fills:
            chosen[name] = _member(record, name)
            if name in fills and (chosen[name] is None or chosen[name] is _ABSENT):
                chosen[name] = detached(fills[name])
            elif chosen[name] is _ABSENT:
                has = list(record) if isinstance(record, dict) else f"only a {type(record).__name__}"
                raise DataError(
                    f"{self.describe(index)} lacks the key {name!r}; it has {has}. Say what stands in, as in "
                    f"fill_nulls={{{name!r}: 0}}"
                )
        return chosen

    def describe(self, index: int) -> str:
        """With its line, which takes a pass over what precedes it."""
        file, (start,) = self.files[self.number_of(index)], self.spans(np.array([index]))[1].tolist()
        lines = sum(file.read(at, min(at + _CHUNK, start)).count(b"\n") for at in range(0, start, _CHUNK))
        return f"{super().describe(index)} (line {lines + 1})"

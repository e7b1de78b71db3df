"""Records from ArrayRecord files, through Grain's reader. Each record is bytes."""

import re
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, Source, check_kind
from jaxstream.storage.files import File, sample_pieces

NAMES, SUFFIX = re.compile(r"\.(array_?record|riegeli)s?(-\d+-of-\d+)?$", re.IGNORECASE), ".array_record"


def open_records(files: list[File], options: Options) -> Source:
    options.refuse_columns()
    return ArrayRecords(files)


class ArrayRecords(Objects):
    def __init__(self, files: list[File]) -> None:
        import grain

        if remote := [file.url for file in files if file.remote]:
            raise ValueError(f"ArrayRecord files are read from a local or mounted path, not from {remote[0]}")
        for file in files:
            check_kind(file, "an ArrayRecord file")
        super().__init__(grain.sources.ArrayRecordDataSource([file.url for file in files]))
        self._files = files

    @cached_property
    def _ends(self) -> Array:
        import grain

        return np.cumsum([len(grain.sources.ArrayRecordDataSource([file.url])) for file in self._files])

    def file_of(self, index: int) -> str:
        return self._files[np.searchsorted(self._ends, index, "right")].url

    @cached_property
    def fingerprint(self) -> str:
        return digest(*(file.sample(sample_pieces(len(self._files))) for file in self._files))

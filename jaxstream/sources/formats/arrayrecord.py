"""Records from ArrayRecord files, through Grain's reader. Each record is bytes."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.formats import Format
from jaxstream.sources.hashing import sampled
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, check_kind
from jaxstream.storage.files import DataError, File
from jaxstream.storage.pool import each

_REMEDY = "If it is truncated or damaged, copy it again"


def _opened(files: list[File]) -> Any:
    import grain

    try:
        return grain.sources.ArrayRecordDataSource([file.url for file in files])
    except RuntimeError as error:  # The library's errors do not name their file.
        if len(files) == 1:
            raise DataError(f"cannot read {files[0].url}: {error}. {_REMEDY}") from error
        for file in files:
            _opened([file])
        raise


class ArrayRecords(Objects):
    def __init__(self, files: list[File], options: Options) -> None:
        options.refuse_columns()
        remote = [file.url for file in files if file.remote and not file.url.startswith("gs://")]
        if remote:
            raise ValueError(
                f"ArrayRecord's library reads local files and gs://, not {remote[0]}; copy the files, or mount them"
            )
        each(partial(check_kind, expected="an ArrayRecord file"), files, concurrent=any(file.remote for file in files))
        super().__init__(_opened(files))
        self._files = files
        self._options = options

    @property
    def record_files(self) -> tuple[list[File], Options]:
        return self._files, self._options

    @cached_property
    def _ends(self) -> Array:
        return np.cumsum([len(_opened([file])) for file in self._files])

    def _one(self, index: int) -> Any:
        try:
            return super()._one(index)
        except RuntimeError as error:
            raise DataError(f"cannot read {self.where(index)}: {error}. {_REMEDY}") from error

    def file_of(self, index: int) -> str:
        return self._files[np.searchsorted(self._ends, index, "right")].url

    @cached_property
    def fingerprint(self) -> str:
        return digest(*sampled(self._files, self._options.store))


FORMATS = [Format("array_record", r"\.(array_?record|riegeli)s?(-\d+-of-\d+)?$", open_records=ArrayRecords)]

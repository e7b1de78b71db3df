"""Records from ArrayRecord files, through Grain's reader. Each record is bytes."""

from functools import cached_property, partial

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.formats import Format
from jaxstream.sources.hashing import sampled
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, check_kind
from jaxstream.storage.files import File
from jaxstream.storage.pool import each


class ArrayRecords(Objects):
    def __init__(self, files: list[File], options: Options) -> None:
        import grain

        options.refuse_columns()
        remote = [file.url for file in files if file.remote and not file.url.startswith("gs://")]
        if remote:
            raise ValueError(
                f"ArrayRecord's library reads local files and gs://, not {remote[0]}; copy the files, or mount them"
            )
        each(partial(check_kind, expected="an ArrayRecord file"), files, concurrent=any(file.remote for file in files))
        super().__init__(grain.sources.ArrayRecordDataSource([file.url for file in files]))
        self._files = files
        self._options = options

    @property
    def record_files(self) -> tuple[list[File], Options]:
        return self._files, self._options

    @cached_property
    def _ends(self) -> Array:
        import grain

        return np.cumsum([len(grain.sources.ArrayRecordDataSource([file.url])) for file in self._files])

    def file_of(self, index: int) -> str:
        return self._files[np.searchsorted(self._ends, index, "right")].url

    @cached_property
    def fingerprint(self) -> str:
        return digest(*sampled(self._files, self._options.store))


FORMATS = [Format("array_record", r"\.(array_?record|riegeli)s?(-\d+-of-\d+)?$", open_records=ArrayRecords)]

"""`records`: rows from arrays, record files or any random-access source."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxstream import checks, rules
from jaxstream.definitions.rows import Rows
from jaxstream.layouts.recordrows import Records
from jaxstream.layouts.streamed import streamed_records
from jaxstream.sources.dispatch import open_source
from jaxstream.sources.source import Options
from jaxstream.storage.client import Store
from jaxstream.streams.stream import Stream


def records(
    source: Any,
    *,
    columns: Sequence[str | int] | None = None,
    fill_nulls: Mapping[Any, Any] | None = None,
    format: str | None = None,
    read: bool = False,
    store: Store | None = None,
    cache_bytes: int | None = None,
) -> Rows:
    """Makes a row of each record of an array, a table, a set of files or a data set of your own.

    Records are read by position when their batch is. The call itself reads what it takes to count them: a Parquet
    file's footer, or one pass over files of the other formats, whose result is cached.

    In a batch, a dict's keys name the fields, and nested ones are joined as in `a/b`. A tuple's fields are `"0"`, `"1"`
    and so on, and a lone value's is `data`. Strings and bytes become arrays of objects. A table's column keeps its
    declared type.

    A tar member's key is its path up to the first dot in its name, and the rest, in lower case, is its field.
    Neighbouring members with one key make a record, and all records must have the same members, unless `columns` or
    `fill_nulls` says otherwise. Links are refused, and nothing is extracted. ArrayRecord files are read by their own
    library, which takes only local paths and `gs://`, and finds its own credentials.

    A DataFrame's rows are taken by position, and an index that has a name is a field. HDF5 files and memmaps are opened
    again by their paths in workers. A compressed HDF5 dataset of up to 64 MiB is unpacked once. A chunk of an array
    that would take more than half the budget is not kept, and each row is then read as a slice.

    Each record of your own source is copied as it is read, so you may fill one buffer again and again. If the source
    has `__getitems__(indices)`, that is asked for many records at once.

    Args:
        source: Any of these:

            - a dict of arrays of one length, a DataFrame, an Arrow table, an h5py group or a `datasets` data set;
            - an array of Zarr, xarray, Dask or TensorStore, a dict of those, a Zarr group or an xarray dataset. They
              stay in their store, and a chunk is read when one of its rows is needed;
            - a path, glob or URL of Parquet, Arrow, CSV, TSV, JSON Lines, tar, TFRecord or ArrayRecord files, or a list
              of such files;
            - a `FileList` of other files, or one with labels, whose records hold each file's `path`, and its
              `label` if it has one;
            - a `stream` with no tokenizer, whose records come shuffled and without end, with no first pass;
            - any object with `__len__` and `__getitem__`. If it has a string attribute `fingerprint`, that is checked
              when a saved state is restored. If it has a method `prefetch(indices)`, that is told this host's coming
              records before they are read.
        columns: Which columns of a table, members of a tar file's records, or keys of JSON objects to read. `"a.b"`
            and `"a/b"` name a member of a struct or an object, and `"a.0"` the first element of a list. The columns of
            a CSV or TSV file with no header go by their numbers, from 0. By default all are read.
        fill_nulls: For any of those columns, the value that stands for a null, and for the column itself where a file
            or a record lacks it.
        format: `"parquet"`, `"arrow"`, `"csv"`, `"tsv"`, `"jsonl"`, `"tar"`, `"tfrecord"`, `"array_record"`, or any
            other that `prepare` takes. By default the files' endings decide. With `"paths"`, no file is opened, and
            each path is a record.
        read: Whether to make a record of each whole file, with its bytes in the field `data`.
        store: How to reach remote files.
        cache_bytes: The most memory that the decoded groups of a table's rows, or the chunks of arrays, may take in
            each process. By default they share one budget with all other blocks: a quarter of the host's memory.

    Returns:
        Rows in the source's order.

    Examples:
        >>> js.records({"x": np.arange(5)}).batch(2)[2]
        {'x': array([4, 0]), 'mask': array([ True, False])}
    """
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    if not isinstance(fill_nulls, Mapping | None):
        raise TypeError(f"fill_nulls must give a value for each column, such as {{'score': {fill_nulls!r}}}")
    if isinstance(source, Stream):
        if format is not None or read or store is not None:
            raise ValueError("a stream has been told how to read its files; leave out format, read and store here")
        with rules.inherited(source):
            return Rows(streamed_records(source, columns, dict(fill_nulls or {})))
    if cache_bytes is not None:
        cache_bytes = checks.integer("cache_bytes", cache_bytes)
    options = Options(columns, dict(fill_nulls or {}), cache_bytes, store or Store())
    return Rows(Records(open_source(source, options, format, checks.flag("read", read))))

"""`stream`: raw files that are read as they are needed, without end."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from jaxstream import checks, rules
from jaxstream.pipeline.traits import not_for_streams
from jaxstream.preparing.iterables import paths_or_records
from jaxstream.preparing.recipe import recipe_of
from jaxstream.sources.formats import formats_among, stream_formats
from jaxstream.sources.tables.extents import open_tables
from jaxstream.storage.addresses import Paths
from jaxstream.storage.client import Store
from jaxstream.storage.files import File
from jaxstream.streams.data import StreamData
from jaxstream.streams.making import DocumentMaker, Maker, RecordMaker
from jaxstream.streams.units import Units
from jaxstream.tokenizing.textfiles import text_files

MAX_STREAMS = 1 << 16


def stream(
    inputs: Paths,
    *,
    seed: int,
    streams: int,
    tokenizer: Any = None,
    where: Callable[[dict[str, Any]], Any] | None = None,
    map: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    random_map: Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]] | None = None,
    format: str | None = None,
    field: str | int | None = None,
    prompt_field: str | int | None = None,
    messages_field: str | int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_variables: Mapping[str, Any] | None = None,
    date: datetime.date | str | None = None,
    train_on: str = "assistant",
    add_bos: bool | None = None,
    add_eos: bool = True,
    bos_id: int | None = None,
    eos_id: int | None = None,
    special_tokens: str | Iterable[str] | None = None,
    skip_empty: bool = False,
    skip_missing: bool = False,
    sort: bool = True,
    store: Store | None = None,
) -> "Stream":
    """Reads raw files as they are needed, shuffled and without end, so that training can start at once.

    Give the result to `windows` or `packed` if it has a tokenizer, and to `records` if it has none. Each record that
    passes `where` comes once in each epoch, with the ids that `prepare` would give it. The call lists the files and
    tries the first few records. The options that are not described here are those of `prepare`.

    A batch is a pure function of its step, but a step that no bookmark leads to costs the time to read up to it. So
    resume with `Loader.set_state` or Orbax.

    Units of text have up to about 16 MiB. A block has about 256 rows, or for records 16 MiB or 16,384 of them, and the
    first three are smaller. Streams go at their own pace, so their epochs overlap a little. For each of its streams, a
    host holds two blocks and a few megabytes of each column that it reads. Past 512 open files, a stream reads its unit
    from the start for each block. The cells of a CSV file come as text.

    The index cache keeps bookmarks too, for the functions' exact code and the files' exact versions. If a schedule or a
    `skip` will bring other streams to a host, its loader counts them beforehand. A changed function that the restore
    does not notice is refused at the first batch if it alters a block that was being read.

    Args:
        inputs: A file, folder, glob or URL, or a list of them. They may be in any format of `prepare`, or be tar or
            TFRecord files, compressed or not.
        seed: Decides the order of the files' parts, of the records in a block, and what `random_map` draws.
        streams: Among how many streams the files are divided. The batch size must divide it or be a multiple of it.
            Make it the batch size, and each row of a batch follows a stream of its own.
        tokenizer: As in `prepare`. Without one, the records stay as they are.
        where: A function that gets each record as a dict, and returns whether to keep it.
        map: A function that gets each record that is kept, and returns the record to use in its place.
        random_map: The same, after `map`, for a function that also gets a `numpy.random.Generator`. That depends only
            on the seed, the record and the epoch.
        format: As in `prepare`, or "tar" or "tfrecord". By default it goes by each file's ending.
        field: As in `prepare`.
        prompt_field: As in `prepare`.
        messages_field: As in `prepare`.
        chat_template: As in `prepare`.
        template_variables: As in `prepare`.
        date: As in `prepare`.
        train_on: As in `prepare`.
        add_bos: As in `prepare`.
        add_eos: As in `prepare`.
        bos_id: As in `prepare`.
        eos_id: As in `prepare`.
        special_tokens: As in `prepare`.
        skip_empty: As in `prepare`.
        skip_missing: As in `prepare`.
        sort: As in `prepare`.
        store: How to reach an object store.

    Raises:
        ValueError: If the files cannot be cut into as many parts as there are streams.
        DataError: If a file is damaged, or if `where` passes nothing in all the files or in 1 GiB of them.

    Examples:
        >>> _ = (folder / "raw.txt").write_text("one line of text\\n" * 100)
        >>> text = js.stream(folder / "raw.txt", tokenizer="bytes", seed=0, streams=2)
        >>> js.packed(text, 32).batch(2)[0]["inputs"].shape
        (2, 32)
    """
    seed = checks.random_seed(seed)
    streams = checks.integer("streams", streams, 1, MAX_STREAMS)
    for name, function in {"where": where, "map": map, "random_map": random_map}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of a record, not {function!r:.60}")
    text_options: dict[str, Any] = {
        "field": field,
        "prompt_field": prompt_field,
        "messages_field": messages_field,
        "chat_template": chat_template,
        "template_variables": template_variables,
        "date": date,
        "train_on": train_on,
        "add_bos": add_bos,
        "add_eos": add_eos,
        "bos_id": bos_id,
        "eos_id": eos_id,
        "special_tokens": special_tokens,
        "skip_empty": skip_empty,
        "skip_missing": skip_missing,
    }
    recipe = None
    maker: Maker = RecordMaker(where, map, random_map)
    if tokenizer is None:
        for name in given_options(stream, text_options):
            raise ValueError(f"{name} is for text, so it needs a tokenizer; give one, or leave {name} out")
    else:
        recipe = recipe_of(tokenizer=tokenizer, keep=(), where=None, map=None, **text_options)
        maker = DocumentMaker(where, map, random_map, recipe)
    store = store or Store()
    files = _listed(inputs, format, checks.flag("sort", sort), store)
    units = Units(open_tables(files, format, maker.fields, stream_formats()), maker.fields, seed, streams, store)
    return Stream(StreamData(units, maker, recipe, seed, streams))


def given_options(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a function's keyword options that differ from its defaults."""
    defaults = function.__kwdefaults__ or {}
    return {name: value for name, value in options.items() if value != defaults[name]}


def _listed(inputs: Any, format: str | None, sort: bool, store: Store) -> list[File]:
    paths = paths_or_records(inputs)
    if isinstance(paths, Iterator):
        raise TypeError("a stream reads files, and these inputs are records; give their files, or use js.prepare")
    files = list(text_files(paths, store, sort))
    formats = formats_among(files, stream_formats())
    if format is None and len(formats) == 1 and formats[0].table is None:  # Indexes and notes lie beside such shards.
        return list(text_files(paths, store, sort, wanted=formats[0]))
    return files


class Stream:
    """Raw files for `windows`, `packed` or `records` to lay out. `stream` makes it.

    Attributes:
        eos_id: The id that ends each document, or `None`.
        bos_id: The tokenizer's id that starts one, or `None`.
        pad_id: The tokenizer's id for padding, or `None`.
        vocab_size: One more than the largest id that the tokenizer can give, or `None` if that is not known.
    """

    def __init__(self, data: StreamData) -> None:
        self._data = data
        self._allowed = rules.allowed()
        manifest: Mapping[str, Any] = data.made_with.manifest if data.made_with else {}
        self.eos_id: int | None = manifest.get("eos_id")
        self.bos_id: int | None = manifest.get("bos_id")
        self.pad_id: int | None = manifest.get("pad_id")
        self.vocab_size: int | None = manifest.get("vocab_size")

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise TypeError(not_for_streams("len"))

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError(not_for_streams("taking documents by their numbers"))

    def split(self, *_: Any, **__: Any) -> NoReturn:
        """Raises `ValueError`. Hold records out with `where`, or keep their files apart, and `prepare` them."""
        raise ValueError(not_for_streams("split"))

    def __repr__(self) -> str:
        return self._data.name


def data_of(stream: Stream) -> StreamData:
    return stream._data

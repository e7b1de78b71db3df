"""Finds the files that `prepare` and `Vocabulary.build` read."""

import logging

from jaxstream.sources.formats import Format
from jaxstream.storage.addresses import Paths, name_order
from jaxstream.storage.client import Store
from jaxstream.storage.files import File
from jaxstream.storage.finder import Finder

log = logging.getLogger("jaxstream")


def text_files(
    paths: Paths, store: Store, sort: bool, output: str = "", wanted: Format | None = None
) -> dict[File, int]:
    """Returns the files in the order to read them, each once, with its place among them as they were given.

    Those in the folder `output` are left out. If a format is `wanted`, a folder or a glob stands for its files alone.
    """
    finder = Finder(paths, store, outside=output)
    found = finder.files() if wanted is None else finder.files(wanted.matches, f".{wanted.name}")
    files = list({file.url: file for file in found}.values())
    if len(files) < len(found):
        log.info("%d files that the inputs name again are read once", len(found) - len(files))
    places = {file: place for place, file in enumerate(files)}
    if sort:
        files.sort(key=lambda file: name_order(file.address))
    return {file: places[file] for file in files}

"""Finds the files that `prepare` and `Vocabulary.build` read."""

import logging

from jaxstream.storage.addresses import Paths, name_order
from jaxstream.storage.client import Store
from jaxstream.storage.files import File
from jaxstream.storage.finder import Finder
from jaxstream.storage.remote import address_of

log = logging.getLogger("jaxstream")


def text_files(paths: Paths, store: Store, sort: bool, output: str = "") -> dict[File, int]:
    """Returns the files in the order to read them, each once, with its place among them as they were given.

    Those in the folder `output` are left out.
    """
    found = Finder(paths, store, outside=output).files()
    files = list({file.url: file for file in found}.values())
    if len(files) < len(found):
        log.info("%d files that the inputs name again are read once", len(found) - len(files))
    places = {file: place for place, file in enumerate(files)}
    if sort:
        files.sort(key=lambda file: name_order(address_of(file)))
    return {file: places[file] for file in files}

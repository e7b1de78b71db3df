"""Sends a `Preparation` to workers. It travels as bytes, so any executor can carry a lambda.

Each task takes those bytes along, so they leave out the tokenizer's file, which may have many megabytes. That is
written to the corpus's folder, where it will stay in any case, and each worker reads it once.
"""

import functools
import io
import pickle
import zlib
from typing import Any

import cloudpickle

from jaxstream.order.arrays import digest
from jaxstream.preparing.tasks import Preparation, Receipt, Task
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import DataError


def packed(preparation: Preparation) -> bytes:
    saved = preparation.recipe.tokenizer.saved

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return f"{saved[0]} {digest(value)}" if saved and value is saved[1] else None

    stream = io.BytesIO()
    try:
        cloudpickle.dump(preparation.folder, stream)
        Packer(stream).dump(preparation)
    except Exception as error:
        raise ValueError(
            f"the tokenizer, where or map cannot be sent to other processes ({error}); pass workers=1"
        ) from error
    if saved:
        preparation.folder.write(*saved)
    return zlib.compress(stream.getvalue(), 1)


@functools.lru_cache(maxsize=1)
def _unpacked(data: bytes) -> Preparation:
    stream = io.BytesIO(zlib.decompress(data))
    folder = pickle.load(stream)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: str) -> bytes:
            name, wanted = reference.split()
            content = folder.read(name)
            if content is None or digest(content) != wanted:
                raise DataError(
                    f"a worker finds {shown(folder.path(name))} missing or changed; every worker must see the output "
                    "folder, and no other run may write another corpus there"
                )
            return content

    return Unpacker(stream).load()


def run_packed(data: bytes, task: Task, one_thread: bool) -> Receipt:
    """Runs a task in a worker."""
    preparation = _unpacked(data)
    if one_thread:
        preparation.recipe.tokenizer.use_one_thread()
    return preparation.run(task)

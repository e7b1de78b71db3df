"""What Orbax and Grain ask of an iterator. Neither is imported here: that takes seconds, and sets up logging."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import jax

from jaxstream import stored
from jaxstream.saved.state import FILE


class Checkpointable(ABC):
    @abstractmethod
    def get_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def set_state(self, saved: Mapping[str, Any]) -> None: ...

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax save the loader as a part of a checkpoint. Orbax calls this; you do not need to.

        The state is taken at once, and host 0 writes it in the background.

        Args:
            directory: The folder that Orbax is creating for the loader.
        """
        text, writes = json.dumps(self.get_state()), jax.process_index() == 0

        async def write() -> None:
            folder = await directory.await_creation()
            if writes:
                (folder / FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax restore the loader from a checkpoint, on any number of hosts. Orbax calls this too.

        Args:
            directory: The folder that `save` wrote to.
        """

        async def read() -> None:
            self.set_state(stored.parse(str(directory / FILE), (directory / FILE).read_bytes()))

        return read()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Grain's handlers take a state that is a dict only from a `DatasetIterator`. `isinstance` looks here
        first, which is the one moment by which Grain is sure to have been imported, if it ever is."""
        if iterator := getattr(sys.modules.get("grain"), "DatasetIterator", None):
            iterator.register(Checkpointable)
        return type(self)


def grain_dataset(new_loader: Callable[[], Any]) -> Any:
    import grain

    class Iterator(grain.DatasetIterator):
        def __init__(self) -> None:
            super().__init__()
            self._loader = new_loader()

        def __next__(self) -> Any:
            return next(self._loader)

        def get_state(self) -> dict[str, Any]:
            return self._loader.get_state()

        def set_state(self, state: dict[str, Any]) -> None:
            self._loader.set_state(state)

        def start_prefetch(self) -> None:
            self._loader.start_prefetch()

        def close(self) -> None:
            self._loader.close()

    class Dataset(grain.IterDataset):
        def __iter__(self) -> Iterator:
            return Iterator()

    return Dataset()

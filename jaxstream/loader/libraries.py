"""What Orbax and Grain ask of an iterator. Neither is imported before it calls: that takes seconds."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from jaxstream import checks
from jaxstream.saved import schemas
from jaxstream.saved.states import FILE


class Checkpointable(ABC):
    """An iterator with a state, which Orbax and Grain can save."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def set_state(self, saved: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _host_files(self) -> dict[str, str]:
        """Returns, by name, the texts that this host saves beside the state."""

    @abstractmethod
    def _read_host_files(self, directory: Any) -> None:
        """Reads those of all the hosts that saved a checkpoint."""

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax save the loader as a part of a checkpoint. Orbax calls this; you do not need to.

        The state is taken at once, and is written in the background by Orbax's primary host, or by each host if it
        has none. Each host also writes its own bookmarks of any `stream`.

        Args:
            directory: The folder that Orbax is creating for the loader.
        """
        orbax = checks.extra("orbax.checkpoint.experimental.v1", "examples")
        writing_state = await orbax.handlers.JsonHandler(FILE).save(directory, self.get_state())
        files = self._host_files()

        async def write() -> None:
            await writing_state
            for name, text in files.items():
                (await directory.await_creation() / name).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax restore the loader from a checkpoint, on any number of hosts. Orbax calls this too.

        Args:
            directory: The folder that `save` wrote to.
        """

        async def read() -> None:
            self.set_state(schemas.parse(str(directory / FILE), (directory / FILE).read_bytes()))
            self._read_host_files(directory)

        return read()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class, which is first registered as a `DatasetIterator`, since Grain takes a dict only from those.

        `isinstance` looks here, which is the one moment by which Grain is sure to have been imported, if it ever is.
        """
        iterator = getattr(sys.modules.get("grain"), "DatasetIterator", None)
        if iterator is not None:
            iterator.register(Checkpointable)
        return type(self)


def grain_dataset(new_loader: Callable[[], Any]) -> Any:
    """Returns a `grain.IterDataset` each of whose iterators is a new loader."""
    import grain

    class LoaderIterator(grain.DatasetIterator):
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

    class LoaderDataset(grain.IterDataset):
        def __iter__(self) -> LoaderIterator:
            return LoaderIterator()

    return LoaderDataset()

"""jaxstream: a data loader for JAX in which a batch is a pure function of its definition and its step."""

from typing import TYPE_CHECKING, Any

from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.opening import open_tokens
from jaxstream.corpus.writing import write_tokens
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.concat import concat
from jaxstream.definitions.mix import mix
from jaxstream.definitions.rows import Rows
from jaxstream.definitions.weights import mixture_weights
from jaxstream.layouts.bucketed import bucketed
from jaxstream.layouts.packed import packed
from jaxstream.layouts.packed_records import packed_records
from jaxstream.layouts.padded import padded
from jaxstream.layouts.records import records
from jaxstream.layouts.segments import segment_offsets
from jaxstream.layouts.sequences import sequences
from jaxstream.layouts.windows import windows
from jaxstream.preparing.prepare import prepare
from jaxstream.rules import allow
from jaxstream.samplers.pk import PKSampler
from jaxstream.samplers.plain import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
)
from jaxstream.samplers.sampler import Sampler
from jaxstream.samplers.weighted import WeightedRandomSampler
from jaxstream.sources.filelist import FileList
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.streams.stream import stream
from jaxstream.tokenizing.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxstream.loader.loader import Loader

__version__ = "0.3.0"

__all__ = [
    "Batches",
    "Corpus",
    "DataError",
    "DistributedSampler",
    "FileList",
    "Loader",
    "PKSampler",
    "RandomSampler",
    "Rows",
    "Sampler",
    "SequentialSampler",
    "Store",
    "SubsetRandomSampler",
    "SubsetSampler",
    "Vocabulary",
    "WeightedRandomSampler",
    "allow",
    "bucketed",
    "concat",
    "mix",
    "mixture_weights",
    "open_tokens",
    "packed",
    "packed_records",
    "padded",
    "prepare",
    "records",
    "segment_offsets",
    "sequences",
    "stream",
    "windows",
    "write_tokens",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports JAX only when a loader is wanted, which keeps workers and the command line quick to start."""
        if name != "Loader":
            raise AttributeError(f"module 'jaxstream' has no attribute {name!r}")
        from jaxstream.loader.loader import Loader

        return Loader

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

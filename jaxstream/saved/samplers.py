"""The names under which samplers are stored, in their JSON, in a loader's state and in Grain's checkpoints.

A class may be renamed, but its name here may not. The names of its arguments are stored too.
"""

import functools
from typing import Any, Literal, TypedDict

FORMAT = "jaxstream-sampler"
VERSION = 1

SEQUENTIAL = "SequentialSampler"
RANDOM = "RandomSampler"
SUBSET = "SubsetSampler"
SUBSET_RANDOM = "SubsetRandomSampler"
WEIGHTED = "WeightedRandomSampler"
PK = "PKSampler"
DISTRIBUTED = "DistributedSampler"

BLOCK_SHUFFLE = "BlockShuffle"
WHOLE_BLOCK_SHUFFLE = "WholeBlockShuffle"
GROUP_SHUFFLE = "GroupShuffle"

WRAPPED = "wrapped"
"""The kind of any other library's sampler, in a state."""
WRAPPED_BY_EPOCH = "_ByEpoch"
WRAPPED_BY_INDEX = "_ByIndex"

GRAIN_ORDER = "GrainOrder"
"""The start of the repr of what `to_grain` returns, which Grain compares when it restores a checkpoint."""


class SavedSampler(TypedDict):
    """What `to_json` writes, beside the format and the version."""

    sampler: dict[str, Any]


@functools.cache
def sampler_schema(kinds: tuple[str, ...]) -> Any:
    """Returns the type of one sampler's arguments. Each class checks its own further ones."""
    return TypedDict("SamplerArguments", {"kind": Literal[kinds], "source": int | dict[str, Any]})  # type: ignore[operator]

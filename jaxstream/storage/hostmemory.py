"""How much of the host's memory one process may fill with blocks."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

_SHARE = 4  # Blocks get a quarter. The rest is for the model's copies, for checkpoints and for the page cache.
_ASSUMED = 8 << 30  # The memory of a system that does not say.
# How Open MPI, MPICH, torchrun and Slurm tell a process how many like it run on its machine.
_NEIGHBOURS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")

workers = 1
"""How many processes take turns at this one's steps, itself included. A loader's worker sets it when it starts."""


def for_blocks() -> int:
    """Returns this process's part of the bytes that its host gives to blocks."""
    return _for_a_loader() // workers


@functools.cache
def _for_a_loader() -> int:
    return usable() // _SHARE // neighbours()


def neighbours() -> int:
    """Returns how many processes of the job its launcher has put on this machine, or 1 if it does not say."""
    told = (os.environ.get(name, "") for name in _NEIGHBOURS)
    return max(next((int(count) for count in told if count.isdecimal()), 1), 1)


def usable(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the limit of this process's container if that is lower."""
    try:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        physical = _ASSUMED
    limits = [physical if physical > 0 else _ASSUMED]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or it says "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yields the files that may limit this process's control group, or one above it, in either version of cgroups.

    A container may see its own group at the top of the tree, so the top is always among them.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / folder / "memory.max"
                yield root / "sys/fs/cgroup" / folder / "memory.high"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"

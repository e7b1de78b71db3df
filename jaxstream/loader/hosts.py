"""The checks that a job's hosts agree, where they share a mesh, and that they differ, where each has its own.

A check may compare only loaders that are known to correspond, or it would refuse a correct job. Two loaders do if they
have the same hosts, were made at the same site in the program, and had the same number of others made there before
them. In a loop, hosts may make their loaders in different orders, so there they must also have the same outline. Steps
correspond if equal loaders begin to read at the same site, for the same time. So a look at a batch by one host alone
meets nothing, and goes unchecked.
"""

import json
import time
from collections import Counter, defaultdict
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxstream import perprocess, rules
from jaxstream.loader import coordination
from jaxstream.loader.callsite import current_site
from jaxstream.loader.coordination import Meeting
from jaxstream.loader.description import MOST_SHOWN, describe, differences
from jaxstream.order.arrays import digest
from jaxstream.pipeline.node import Node, leaves

_made: defaultdict[str, list[str]] = defaultdict(list)  # A hash of each definition, by the series that it is in.
_starts: Counter[str] = Counter()  # How often loaders have begun to read, by series.


def check_for(batches: Node, hosts: set[int]) -> "HostCheck | None":
    """Returns the check, if one is needed, for a loader being made now whose arrays lie on these hosts' devices."""
    if not coordination.is_available():
        return None
    holds_some = jax.process_index() in hosts
    if len(hosts) > 1:
        return _SharedMeshCheck(batches, hosts) if holds_some and rules.applies("hosts-differ") else None
    return _OwnMeshCheck(batches, holds_some) if rules.applies("same-rows") else None


class HostCheck:
    """What a loader asks of the other hosts. A subclass asks it at one of two moments."""

    def before_reading(self, step: int) -> None:
        """Is called before the first batch, and before the first after each restore. It may refuse."""

    def after_reading(self, batch: dict[str, Any]) -> None:
        """Is called with each batch before the loop gets it. It may refuse."""


class _MeetingCheck(HostCheck):
    """A check that takes its place among the loaders that were made at the same site."""

    def __init__(self, batches: Node, hosts: set[int]) -> None:
        site = current_site()
        self._process = perprocess.current  # The coordination service cannot be reached after a fork.
        self._size = len(hosts)
        self._in_loop = site.in_loop
        self._definition = _overview(batches, fingerprints=False)
        self._hash = digest(json.dumps(self._definition, sort_keys=True))
        outline = repr((batches.specs(), batches.size, [leaf.size for leaf in leaves(batches)])) if site.in_loop else ""
        self._series = digest(type(self).__name__, site.key, repr(sorted(hosts)), outline)
        # In a loop, a host that comes much later may have left out a round.
        self._meeting = Meeting(self._series, len(_made[self._series]), self._size, punctual=site.in_loop)
        self._voted = False
        _made[self._series].append(self._hash)


class _SharedMeshCheck(_MeetingCheck):
    """Refuses hosts that share a mesh, but not a definition or a step. It reads no data."""

    def __init__(self, batches: Node, hosts: set[int]) -> None:
        super().__init__(batches, hosts)
        self._refused: dict[int, str] = {}  # By step, so that asking again does not get past a refusal.

    def before_reading(self, step: int) -> None:
        if self._process is not perprocess.current:
            return
        objection = self._refused.get(step) or self._objection(step)
        if objection is not None:
            self._refused[step] = objection
            rules.refuse(
                "hosts-differ",
                f"{objection}. They share a mesh, so some rows would come twice and others never; give every host "
                "the same definition, seeds and step, and leave it to the loader to divide the rows",
            )

    def _objection(self, step: int) -> str | None:
        if not self._voted:
            self._voted = True
            self._vote_on_definition()
        steps = self._vote_on_step(step)
        deadline = time.monotonic() + coordination.PATIENCE
        return self._meeting.verdict(deadline) or steps.verdict(deadline)

    def _vote_on_definition(self) -> None:
        made = _made[self._series]
        own = {"host": jax.process_index(), "view": self._definition, "made": len(made), "all": digest(*sorted(made))}
        first = json.loads(self._meeting.first("definition", json.dumps(own)))
        # If one host has made more loaders here, or the same ones in another order, these two may not correspond.
        correspond = own["made"] == first["made"] and own["all"] != first["all"]
        self._meeting.vote(_difference(first, own) if correspond else None)

    def _vote_on_step(self, step: int) -> Meeting:
        series = digest(self._series, self._hash, current_site().key)
        meeting = Meeting(series, _starts[series], self._size, punctual=self._in_loop)
        _starts[series] += 1
        own = {"host": jax.process_index(), "view": {"step": step}}
        meeting.vote(_difference(json.loads(meeting.first("step", json.dumps(own))), own))
        return meeting


class _OwnMeshCheck(_MeetingCheck):
    """Refuses hosts that each have their own mesh, but the same definition and the same first batch.

    The batch tells apart hosts that each hold their own data under one definition.
    """

    _objection: str | None = None

    def __init__(self, batches: Node, holds_some: bool) -> None:
        super().__init__(batches, set(range(jax.process_count())))
        if not holds_some:  # The mesh is another host's, so this one gets no rows at all.
            self._voted = True
            self._meeting.vote(None)

    def after_reading(self, batch: dict[str, Any]) -> None:
        if not self._voted and self._process is perprocess.current:
            self._voted = True
            own = str(jax.process_index())
            first = self._meeting.first(digest(self._hash, _hash_of(batch)), own)
            self._meeting.vote(None if first == own else f"hosts {first} and {own} get the same rows")
            self._objection = self._meeting.verdict(time.monotonic() + coordination.PATIENCE)
        if self._objection is not None:
            rules.refuse(
                "same-rows",
                f"{self._objection}, because they have one definition and each has a mesh of its own devices; "
                "build the mesh from jax.devices(), not jax.local_devices()",
            )


def _hash_of(batch: dict[str, Any]) -> str:
    with jax.transfer_guard_device_to_host("allow"):
        arrays = [np.asarray(batch[name]) for name in sorted(batch)]
    return digest(*(repr(array.tolist()) if array.dtype.hasobject else array.tobytes() for array in arrays))


def _overview(batches: Node, *, fingerprints: bool) -> dict[str, Any]:
    """Returns, for JSON, all that decides any of the steps."""
    definition = describe(batches, batches.end, fingerprints=fingerprints)
    return {
        "num_steps": batches.size,
        "of": definition,
        "specs": repr([sorted(each.items()) for each in batches.specs()]),
    }


def _difference(usual: dict[str, Any], odd: dict[str, Any]) -> str | None:
    """Returns how one host's view differs from another's, or None if it does not."""
    if usual["view"] == odd["view"]:
        return None
    changes = differences(usual["view"], odd["view"], f"on host {usual['host']} is", f"on host {odd['host']} is")
    return f"host {odd['host']} differs from host {usual['host']}: {changes}"


def check_all_hosts(batches: Node, step: int) -> None:
    """Compares every host's definition, data and step, in a collective that every host must join."""
    view = {"step": step, **_overview(batches, fingerprints=True)}
    data = np.frombuffer(json.dumps(view, sort_keys=True).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.pad(data, (0, longest - len(data)), constant_values=ord(" "))
    texts = [row.tobytes() for row in multihost_utils.process_allgather(padded).reshape(jax.process_count(), -1)]
    usual = texts.index(Counter(texts).most_common(1)[0][0])
    odd = [host for host, text in enumerate(texts) if text != texts[usual]][:MOST_SHOWN]
    views = {host: {"host": host, "view": json.loads(texts[host])} for host in (usual, *odd)}
    if odd:
        found = ". ".join(str(_difference(views[usual], views[host])) for host in odd)
        raise ValueError(f"the hosts disagree. {found}")

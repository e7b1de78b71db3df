"""What the campaign reads. To add a kind, write a function of a `Data` in a module here, marked with `@kind()`.

Its batches must be endless and hold numbers. Their size must divide by 8, and each field's second axis by 4. Workers
and the releases import these modules, so they import no library but NumPy and jaxstream at their tops.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import jaxstream as js

FIRST, SECOND = "ae763ff", "f2520c0"
RAW, BY_STREAMS = "raw streams", "mixtures by streams"
KINDS = {}


@dataclass(frozen=True)
class Kind:
    define: Callable
    since: str | None
    remote: bool
    families: tuple[str, ...]


def kind(*, since=None, remote=True, allow=None, families=()):
    """`since` is the first release that can define it, if any can, and `remote` says that it can be read from a store.

    `allow` names a rule that refuses it, which the releases did not have. The summary adds up the lives of each of the
    `families`.
    """

    def register(define):
        lifted = js.allow(allow)(define) if allow and hasattr(js, "allow") else define
        KINDS[define.__name__] = Kind(lifted, since, remote, families)
        return define

    return register


@dataclass(frozen=True)
class Data:
    """The files of `tests.faults.data`, in a folder or under a URL."""

    root: str
    store: js.Store | None = None

    def tokens(self, name, **options):
        return js.open_tokens(f"{self.root}/{name}", store=self.store, **options)

    def records(self, name, **options):
        return js.records(f"{self.root}/{name}", store=self.store, **options)

    def stream(self, name, **options):
        return js.stream(f"{self.root}/{name}", store=self.store, seed=0, **options)

    def pairs(self):
        return self.tokens("web"), self.tokens("chat")


# The campaign's draws go by the order of the kinds.
for _module in ("tokens", "buckets", "records", "views", "samplers", "mixtures", "streams", "ragged"):
    importlib.import_module(f"{__name__}.{_module}")

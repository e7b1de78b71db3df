"""The rules that refuse a doubtful program, and `allow`, which is the only way to lift one.

A rule is for a case that would give wrong training data, but that a user could also mean. A case that nobody could
mean is a plain error, and one whose meaning is clear is simply done right.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from jaxstream import checks

RULES = {
    # Definitions.
    "leak": "A split whose parts would share documents or records.",
    "missing-labels": "A split of a labelled file list that leaves a part without some label.",
    "cut-answers": "Rows that cut an answer off from its prompt.",
    "lost-mask": "Batches that would train on what a loss mask, a masked document, padding or a filler row hides.",
    "tokenizers": "Corpora that are used together, though they give one id to different tokens.",
    "replay": "A later stage that gives again what an earlier one has given.",
    "same-seed": "Two `random_map`s that would draw the same numbers.",
    "impure": "A function whose result depends on more than its row.",
    "frozen-sampler": "Another library's random sampler, of which one pass would be used for ever.",
    "starved-source": "A mixture whose periods or epochs are too short for some of its data ever to come.",
    "moved-rows": "Lanes or a mixture's schedule, whose rows are then moved from the steps that they were meant for.",
    "source-ids": "Stages or parts in which one `source_id` stands for different sources.",
    "mask-as-indices": "A selection of zeros and ones, which would be read as the numbers of documents.",
    "unpaired": "Parallel corpora whose documents do not correspond.",
    "empty": "Sequences or a filter that leave no row, or a `prepare` that leaves no document or answer.",
    # The loader.
    "hosts-differ": "Hosts that share a mesh, but not a definition or a step.",
    "same-rows": "Hosts that each have a mesh of their own, and would all read the same rows.",
    "narrowing": "64-bit values that become equal when JAX narrows them to 32 bits.",
    "failures": 'A function under `on_error="mask"` that fails on too many of its rows.',
    # Files and text.
    "mixed-splits": "A folder or pattern that holds training files beside validation or test files.",
    "missing-shards": "A folder or pattern that lacks some of the shards that its files' names count.",
    "skipped-files": "A folder with files that may be data, but would be passed over.",
    "table-log": "A folder that is a Delta, Iceberg or Hudi table, whose files also hold deleted rows.",
    "dropped-columns": "Files of one table that do not all have the same columns, so that some would be left out.",
    "stray-quotes": "A TSV file in which a pair of quotes would join several whole rows into one.",
    "classes": "Folders whose names would give labels other than the classes that were meant.",
    "half-records": "Tar members of one key that lie apart, and would become several records.",
    "credentials": "A file list that is saved with logins or signatures in its addresses.",
    "lost-content": "A chat template that leaves out some of a conversation.",
    "endless-answers": "A chat template that ends an answer with no token, so that a model cannot learn to stop.",
}
"""Each rule's name, and what it refuses. The manual prints this table."""

_allowed: ContextVar[frozenset[str]] = ContextVar("jaxstream's allowed rules", default=frozenset())

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Refused(ValueError):
    """A rule has refused the program. The message ends with the call that lifts the rule."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(rule, reason)
        self.rule = rule
        self.reason = reason

    def __str__(self) -> str:
        return f'{self.reason}. If you do mean it, use js.allow("{self.rule}")'


@contextmanager
def allow(*rules: str) -> Iterator[None]:
    """Lifts some refusals for whatever is made inside the `with` block.

    What is made there remembers it, through later calls, pickling and workers. It has the batches and the saved states
    that it would have without the rule. For a rule that is checked while batches are read, make the `Loader` inside
    the block.

    Args:
        *rules: The names of the rules. A refusal ends with the name of its own.

    Examples:
        >>> rows = js.records({"x": np.arange(8)})
        >>> with js.allow("replay"):
        ...     batches = rows.batch(2).then(rows.batch(4), at=1)
        >>> [batch["x"].tolist() for batch in batches]
        [[0, 1], [0, 1, 2, 3], [4, 5, 6, 7]]
    """
    token = _allowed.set(_allowed.get().union(checks.choice("rule", rule, RULES) for rule in rules))
    try:
        yield
    finally:
        _allowed.reset(token)


def allowed() -> frozenset[str]:
    """Returns the rules that are lifted here and now. An object keeps them, to lift them again in its later work."""
    return _allowed.get()


def inherited(*objects: object) -> AbstractContextManager[None]:
    """Lifts the rules that were lifted when any of these was made, as for a call that makes something of them."""
    return allow(*{rule for each in objects for rule in getattr(each, "_allowed", ())})


def applies(rule: str) -> bool:
    """Returns whether the rule is in force, so that a costly check can be left out where it is not."""
    return checks.choice("rule", rule, RULES) not in _allowed.get()


def refuse(rule: str, reason: str) -> None:
    """Raises `Refused`, unless the rule is lifted. `reason` gives the cause and the better call, with no full stop."""
    if applies(rule):
        raise Refused(rule, reason)


def remembering(method: Callable[Concatenate[Any, Arguments], Result]) -> Callable[Concatenate[Any, Arguments], Result]:
    """Makes a method run with the rules lifted that its object keeps in `_allowed`."""

    @functools.wraps(method)
    def run(self: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with inherited(self):
            return method(self, *arguments, **options)

    return run

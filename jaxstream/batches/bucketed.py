"""`bucketed`: turns the user's options into buckets."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.batches.buckets import Bucketed
from jaxstream.batches.pairs import Recipe, Side, Widths
from jaxstream.order.buckets import BucketOrder, least_padding
from jaxstream.order.ramp import MAX_BATCH
from jaxstream.rows.tokens import MAX_SEQ_LEN
from jaxstream.sources.corpus import Corpus, as_corpus
from jaxstream.sources.shard import Delimiter
from jaxstream.storage.indexcache import SortedIndex
from jaxstream.text.alignments import Alignments
from jaxstream.text.vocabulary import Morphemes

log = logging.getLogger("jaxstream")


def bucketed(
    source: Corpus,
    target: Corpus | None = None,
    *,
    batch_size: int | None = None,
    tokens_per_batch: int | None = None,
    boundaries: Sequence[int] | None = None,
    num_buckets: int = 8,
    multiple_of: int = 1,
    seed: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
    pad_id: int = 0,
    replacement: bool = False,
    overlong: str = "error",
    alignments: str | os.PathLike[str] | Iterable[Sequence[int]] | None = None,
    morphemes: Morphemes | None = None,
) -> Bucketed:
    """Batches from one corpus or two parallel ones. A record goes by its longer side, EOS included.

    Give `boundaries` (widths), or get the `num_buckets` with the least padding. With no `seed` the order is short
    to long; with one it is shuffled anew each epoch; with `replacement` too, it is an endless stream of draws.
    A record past the last boundary is `overlong`: "error", "truncate", "drop", or "keep" in one more bucket.

    >>> source = js.write_tokens(folder / "source", [[4, 5], [6, 7, 8]], eos_id=2)
    >>> bucketed(source, batch_size=2, boundaries=[4])[0]["encoder_inputs"].tolist()
    [[6, 7, 8, 2], [4, 5, 2, 0]]
    """
    if (batch_size is None) == (tokens_per_batch is None):
        raise ValueError("give either batch_size or tokens_per_batch")
    if checks.flag("replacement", replacement) and seed is None:
        raise ValueError("replacement=True draws at random, so it needs a seed")
    checks.choice("overlong", overlong, ("error", "truncate", "drop", "keep"))
    if boundaries is None and overlong != "error":
        raise ValueError(f"overlong={overlong!r} needs boundaries: without them the last bucket fits every record")
    recipe = _recipe(source, target, bos_id, eos_id, pad_id, alignments, morphemes)
    key = " ".join(f"{side.corpus._cache_key()} {side.eos_id} {side.opened}" for side in recipe.sides)
    index = SortedIndex(f"widths {key}", Widths(recipe.sides))
    if boundaries is None:
        count = checks.integer("num_buckets", num_buckets, 1, 1024)
        widths = least_padding(index.keys.tolist(), index.counts.tolist(), count)
    else:
        widths = [checks.integer("a boundary", width, 1, MAX_SEQ_LEN) for width in boundaries]
        if not widths or widths != sorted(set(widths)):
            raise ValueError(f"boundaries must be one or more widths that rise, not {widths}")
    ends = index.starts[np.searchsorted(index.keys, widths, "right")].tolist()
    over = len(source) - ends[-1] if ends else 0
    if over and overlong == "error":
        raise ValueError(
            f"{over} records are longer than the last boundary, {widths[-1]} (the longest needs {index.keys[-1]}); "
            "raise it, or pass overlong='truncate', 'drop' or 'keep'"
        )
    if over and overlong == "keep":
        widths, ends, over = [*widths, int(index.keys[-1])], [*ends, len(source)], 0
    elif over:
        ends[-1] += over * (overlong == "truncate")
        log.warning("overlong=%r affects %d records longer than %d", overlong, over, widths[-1])
    counts = np.diff(np.array([0, *ends], np.int64))
    sizes = np.array([_rows(width, batch_size, tokens_per_batch, multiple_of) for width in widths], np.int64)
    if replacement and not counts.any():
        raise ValueError("cannot draw from no records")
    seed = None if seed is None else checks.random_seed(seed)
    order = BucketOrder(counts[counts > 0], sizes[counts > 0], seed, boundaries is None, replacement)
    lost = {{"truncate": "records truncated", "drop": "records dropped"}[overlong]: over} if over else {}
    return Bucketed(recipe, index, np.array(widths, np.int64)[counts > 0], order, lost)


def _rows(width: int, batch_size: int | None, budget: int | None, multiple_of: int) -> int:
    multiple_of = checks.integer("multiple_of", multiple_of, 1)
    if batch_size is not None:
        size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        if size % multiple_of:
            raise ValueError(f"batch_size {size} is not a multiple of multiple_of, {multiple_of}")
        return size
    size = checks.integer("tokens_per_batch", budget, 1, 2**31) // width // multiple_of * multiple_of
    if not size:
        raise ValueError(
            f"tokens_per_batch {budget} cannot hold {multiple_of} row(s) of the bucket {width} wide; "
            f"raise it to {width * multiple_of}, or use narrower boundaries"
        )
    return size


def _recipe(
    source: Corpus,
    target: Corpus | None,
    bos_id: int | None,
    eos_id: int | None,
    pad_id: int,
    alignments: Any,
    morphemes: Morphemes | None,
) -> Recipe:
    def own(name: str, given: int | None, corpus: Corpus) -> int:
        value = checks.token_id(name, getattr(corpus, name) if given is None else given)
        if value is None:
            raise ValueError(f"{corpus!r} records no {name}; pass {name}=")
        return value

    corpora = [as_corpus("source", source), *([] if target is None else [as_corpus("target", target)])]
    checks.integer("the number of records", len(source), 0, checks.MAX_ID)
    if target is not None:
        counts = [(len(source), len(target))]
        if source._part is not None and target._part is not None:  # Parts of unequal files may be equal by chance.
            counts.append((source._documents.count, target._documents.count))
        for sources, targets in counts:
            if sources != targets:
                raise ValueError(f"the source has {sources} lines and the target {targets}; they must pair up")
        for corpus in corpora:
            if corpus._notes["skipped_empty"]:
                raise ValueError(f"{corpus!r} was prepared without its empty lines, which may shift the pairing")
    elif alignments is not None:
        raise ValueError("alignments need a target")
    if not isinstance(morphemes, Morphemes | None):
        raise TypeError(f"morphemes must come from Vocabulary.morphemes(), not be {morphemes!r}")
    sides: tuple[Side, ...] = (Side(source, own("eos_id", eos_id, source)),)
    begin = None
    if target is not None:
        end, begin = own("eos_id", eos_id, target), own("bos_id", bos_id, target)
        sides += (Side(target, end, opened=target._delimiter == Delimiter(begin, leads=True)),)
    links = None
    if alignments is not None:
        links = Alignments(alignments, *(side.lengths(np.arange(len(source))) for side in sides))
    return Recipe(sides, begin, checks.pad_id(pad_id), links, morphemes)

"""`bucketed`: batches of records of like length, in a few static shapes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxstream import checks
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import node_of
from jaxstream.pipeline.layouts.buckets import BucketOptions
from jaxstream.pipeline.layouts.record_buckets import RecordBuckets
from jaxstream.pipeline.layouts.sentence_buckets import SentenceBuckets
from jaxstream.pipeline.layouts.sentences import Sentences, sides_of
from jaxstream.pipeline.rows import Rows
from jaxstream.sources.corpus import Corpus
from jaxstream.text.vocabulary import Morphemes


def bucketed(
    source: Corpus | Rows,
    target: Corpus | None = None,
    *,
    lengths: Mapping[str, Any] | None = None,
    widths: str = "shared",
    batch_size: int | None = None,
    tokens_per_batch: int | None = None,
    boundaries: Sequence[int] | Sequence[Sequence[int]] | None = None,
    num_buckets: int = 8,
    multiple_of: int = 1,
    seed: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
    pad_id: int | Mapping[str, float] | None = 0,
    replacement: bool = False,
    overlong: str = "error",
    alignments: str | os.PathLike[str] | Iterable[Sequence[int]] | None = None,
    morphemes: Morphemes | None = None,
    sort: bool = True,
) -> "BucketedBatches":
    """Batches in a few static shapes, from one corpus, two parallel ones, or rows with ragged fields.

    Args:
        source: A corpus, or finite rows of any kind.
        target: The corpus whose document i goes with the source's.
        lengths: For rows: each ragged field's length in every row, which the row must not exceed.
        widths: For two corpora: "shared" pads both sides to the longer one's bucket, and "separate" each to its own.
        batch_size: The rows of every batch. Give this or `tokens_per_batch`.
        tokens_per_batch: The most slots of a batch, on its wider side or in the first field of `lengths`.
        boundaries: The buckets' widths, EOS included. Where fields have their own widths, either a tuple of those
            for each bucket, or the first field's alone.
        num_buckets: With no `boundaries`, how many to choose, for the least padding.
        multiple_of: What every batch size must be a multiple of, such as the number of devices.
        seed: Shuffles records and steps, anew each epoch. With none the order is short to long.
        bos_id: What the decoder's input starts with; by default the target's own.
        eos_id: What ends each side; by default its corpus's own.
        pad_id: What pads tokens; None for each corpus's own. For rows it pads the ragged fields of integers, or it is
            a dict of values by field.
        replacement: Makes an endless stream of draws.
        overlong: For a record that no boundary holds: "error", "truncate", "drop", or "keep" in one more bucket.
        alignments: A file of `source-target` links, or each pair's source position for every target word.
        morphemes: From `Vocabulary.morphemes`, to split each source token.
        sort: Whether a batch's rows come by falling length. If not, a host plans only its own rows.

    >>> source = js.write_tokens(folder / "source", [[4, 5], [6, 7, 8]], eos_id=2)
    >>> bucketed(source, batch_size=2, boundaries=[4])[0]["encoder_inputs"].tolist()
    [[6, 7, 8, 2], [4, 5, 2, 0]]
    >>> clips = js.records([{"audio": [0.5]}, {"audio": [0.25, 0.75]}])
    >>> bucketed(clips, lengths={"audio": [1, 2]}, batch_size=2, num_buckets=1)[0]["audio"].tolist()
    [[0.25, 0.75], [0.5, 0.0]]
    """
    options = BucketOptions(
        batch_size, tokens_per_batch, boundaries, num_buckets, multiple_of, seed, replacement, overlong, sort
    )
    separate = checks.choice("widths", widths, ("shared", "separate")) == "separate"
    if isinstance(source, Rows):
        given = {"target": target, "bos_id": bos_id, "eos_id": eos_id, "alignments": alignments, "morphemes": morphemes}
        for name, value in given.items():
            if value is not None:
                raise TypeError(f"{name} is for corpora; buckets of rows hold the rows' own fields")
        return BucketedBatches(RecordBuckets(node_of(source), lengths, options, pad_id))
    if lengths is not None:
        raise TypeError(f"lengths is for rows, such as js.records(source), not for a {type(source).__name__}")
    sentences = Sentences(sides_of(source, target, bos_id, eos_id, pad_id), separate and target is not None)
    return BucketedBatches(SentenceBuckets(sentences, options, alignments, morphemes))


class BucketedBatches(Batches):
    """`boundaries` are the widths in use, and `lost` counts the records that were cut or dropped."""

    def __init__(self, layout: SentenceBuckets | RecordBuckets) -> None:
        super().__init__(layout)
        self._layout, self.boundaries, self.lost = layout, layout.buckets.boundaries, layout.buckets.lost

    @property
    def fill(self) -> float:
        """The share of slots that hold tokens, or for rows, that of the first field in `lengths`."""
        census = self._layout.census()
        return (census.tokens or 0) / (census.slots or 1)

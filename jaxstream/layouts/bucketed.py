"""`bucketed`: batches of records of like length, in a few static shapes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxstream import checks, rules
from jaxstream.corpus.corpus import Corpus
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.layouts.bucketed_rows import BucketedRows, bucketed_rows
from jaxstream.pipeline.buckets import BucketOptions
from jaxstream.seq2seq.bucketed_sentences import BucketedSentences, bucketed_sentences
from jaxstream.seq2seq.sentences import Sentences, sides_of
from jaxstream.tokenizing.vocabulary import Morphemes


def bucketed(
    source: Corpus | Rows,
    target: Corpus | None = None,
    *,
    lengths: Mapping[str, Any] | str | None = None,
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
    """Batches records of like length together, in a few fixed shapes, so that little goes to padding.

    Each shape is a bucket. A step takes all its rows from one bucket, and every host has the same shape at that step.
    A jitted function compiles once for each shape, and `specs` lists them all ahead. For corpora, the first call passes
    over the lengths, and caches an index of 8 bytes a record. For rows, it reads one row to learn the dtypes, and keeps
    the lengths in memory.

    To save filler rows, a bucket's last few records may go in the next wider one. With separate widths, a record goes
    in the first shape that holds it, and the shapes come from a local search that may miss the best. The widths that
    are chosen leave no room above a bucket's longest record. `lengths` are in the order of the rows, so shuffle with
    `seed`, and not the rows themselves. A target's loss mask goes into `weights`.

    Args:
        source: A corpus, or finite rows with fields whose first axis varies in length.
        target: A parallel corpus, whose document i goes with document i of `source`.
        lengths: For rows, a dict that gives each varying field's length in every row, as an array or as the name of a
            column, which is read in one cached pass. A list column's name alone gives its own lengths. A row may turn
            out shorter than this says, or longer as far as its bucket has room.
        widths: For two corpora, `"shared"` pads both sides to one width, and `"separate"` gives each side its own.
            The fields of rows always have their own.
        batch_size: The number of rows in every batch. Give either this or `tokens_per_batch`.
        tokens_per_batch: The most slots that a batch may have, so that narrow buckets get more rows. It counts the
            wider side of a pair, or the first field in `lengths`.
        boundaries: The buckets' widths, rising, with room for EOS. Where sides or fields have their own widths, give a
            tuple of those for each bucket, or give the first one's widths alone and the others get what they need.
        num_buckets: Without `boundaries`, the most buckets to make. Their widths are chosen to keep the padding low.
        multiple_of: A number that must divide every batch size, such as the number of devices.
        seed: If given, the records and the steps are shuffled, anew in each epoch. Otherwise the order is from short
            to long.
        bos_id: The id that starts the decoder's input. By default it is the target corpus's own.
        eos_id: The id that ends each sentence. By default it is each corpus's own. A sentence that ends with it
            already does not get a second.
        pad_id: The id that fills the unused slots. `None` takes each corpus's own. For rows, a number pads the varying
            fields that hold integers, a dict gives a value by field, and all else is padded with zero.
        replacement: Whether to draw without end: a bucket in proportion to its records, and then its rows with
            replacement. It needs a `seed`.
        overlong: What happens to a record that none of the `boundaries` holds. `"error"` refuses it, `"truncate"` cuts
            it to the last bucket, `"drop"` leaves it out, and `"keep"` adds one more bucket for such records.
        alignments: For two corpora, a file with a line of `source-target` links for each pair, or for each pair a list
            of its target words' source positions. It adds the field `alignments`, which is -1 where there is no link.
        morphemes: The result of `Vocabulary.morphemes`. It adds the fields `morphemes` and `morpheme_weights`, which
            hold the parts of each source token.
        sort: Whether a batch's rows come by falling length. If not, each host works out only its own rows, which is
            quicker on many hosts.

    Returns:
        Batches whose `boundaries`, `fill` and `lost` say how the buckets came out. They have these fields:

            - A corpus gives `encoder_inputs` and `encoder_lengths`, both with the EOS.
            - A `target` adds `decoder_inputs` (BOS and the sentence), `targets` (the sentence and EOS) and `weights`.
            - Rows keep their fields. Each one in `lengths` is padded, and has its lengths in `FIELD_lengths`.
            - `index` is each record's number, and `mask` is true. In filler rows they are -1 and false.

    Examples:
        >>> source = js.write_tokens(folder / "source", [[4, 5], [6, 7, 8]], eos_id=2)
        >>> js.bucketed(source, batch_size=2, boundaries=[4])[0]["encoder_inputs"].tolist()
        [[6, 7, 8, 2], [4, 5, 2, 0]]
        >>> clips = js.records([{"audio": [0.5]}, {"audio": [0.25, 0.75]}])
        >>> js.bucketed(clips, lengths={"audio": [1, 2]}, batch_size=2, num_buckets=1)[0]["audio"].tolist()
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
        with rules.inherited(source):
            return BucketedBatches(bucketed_rows(node_of(source), lengths, options, pad_id))
    if lengths is not None:
        raise TypeError(f"lengths is for rows, such as js.records(source), not for a {type(source).__name__}")
    with rules.inherited(source, target):
        sentences = Sentences(sides_of(source, target, bos_id, eos_id, pad_id), separate and target is not None)
        return BucketedBatches(bucketed_sentences(sentences, options, alignments, morphemes))


class BucketedBatches(Batches):
    """The `Batches` that `bucketed` returns, which also say how the buckets came out.

    Methods such as `repeat` return plain `Batches`, so read these figures first.

    Attributes:
        boundaries: The width of each bucket that holds a record, or a tuple of widths where sides or fields have their
            own.
        lost: What `overlong` took away: `{"records truncated": n}`, `{"records dropped": n}`, or an empty dict.
    """

    def __init__(self, layout: BucketedSentences | BucketedRows) -> None:
        super().__init__(layout)
        self._layout = layout
        self.boundaries = layout.buckets.boundaries
        self.lost = layout.buckets.lost

    @property
    def fill(self) -> float:
        """The share of an epoch's slots that are not padding. For rows, it counts the first field in `lengths`."""
        return self._layout.census().fill

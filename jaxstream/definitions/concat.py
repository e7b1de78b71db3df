"""`concat`: corpora, or rows, end to end."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from jaxstream import rules
from jaxstream.corpus.corpus import Corpus, concatenated
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.definition import Definition, node_of
from jaxstream.definitions.rows import Rows
from jaxstream.inspecting.joining import check_source_ids, check_tokenizers
from jaxstream.pipeline.concatenated import Concatenated

Kind = TypeVar("Kind", Corpus, Rows)


def concat(parts: Iterable[Kind]) -> Kind:
    """Joins corpora, or rows, end to end. No token or record is copied.

    In a joined corpus, `explain`, `find` and `mask_documents` number the documents on through the distinct corpora, in
    the order in which those first come. Joined rows over different data keep their own numbers, and those methods know
    them as the sources `"0"`, `"1"` and so on.

    Args:
        parts: A list of corpora, or a list of rows. Corpora must agree in their special ids, and must all have loss
            masks or none. Rows must agree in their fields and dtypes, and only the last may be endless.

    Returns:
        A `Corpus` with the documents of all the parts, or `Rows` with all their rows.

    Examples:
        >>> first, second = js.records({"x": np.arange(2)}), js.records({"x": np.arange(7, 9)})
        >>> js.concat([first, second]).batch(4)[0]["x"].tolist()
        [0, 1, 7, 8]
    """
    if isinstance(parts, Corpus | Definition | Mapping | str) or not isinstance(parts, Iterable):
        raise TypeError(f"concat takes a list of corpora or of rows, as in concat([a, b]), not {type(parts).__name__}")
    listed: list[Any] = list(parts)
    if not listed:
        raise ValueError("there is nothing to concat; give at least one part")
    kind = Corpus if isinstance(listed[0], Corpus) else Rows
    for number, part in enumerate(listed):
        if isinstance(part, Batches):
            raise TypeError(f"part {number} is batches; concat the rows before batch(), or use first.then(later)")
        if not isinstance(part, kind):
            raise TypeError(f"the parts must all be corpora or all be rows, but part {number} is {type(part).__name__}")
    if kind is Corpus:
        return cast(Kind, concatenated(listed))
    with rules.inherited(*listed):
        node = Concatenated(tuple(map(node_of, listed)))
        rows = Rows(node)
        check_tokenizers(node.numbered, "part")
        check_source_ids(node.parents, "part")
        return cast(Kind, rows)

"""The check that document i of one corpus goes with document i of the others."""

from jaxstream.corpus.selecting import check_selected_alike
from jaxstream.corpus.tokens import Tokens
from jaxstream.preparing.lineup import check_prepared_alike


def check_parallel(corpora: dict[str, Tokens]) -> None:
    """Refuses corpora, each under the words that describe it, whose documents do not pair up."""
    (first, model), *others = corpora.items()
    for name, other in others:
        counts = [(len(model), len(other))]
        if model.documents.label and other.documents.label:  # Parts of unequal files may be equal by chance.
            counts.append((model.documents.whole.count, other.documents.whole.count))
        for one, two in counts:
            if one != two:
                raise ValueError(f"the {first} has {one} lines and the {name} {two}; they must pair up")
    check_selected_alike(corpora)
    for corpus in corpora.values() if others else ():
        if corpus.skipped_records:
            raise ValueError(f"{corpus!r} was prepared without its empty lines, which may shift the pairing")
    check_prepared_alike(corpora)

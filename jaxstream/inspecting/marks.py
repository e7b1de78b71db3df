"""The rule `lost-mask` for `select`: where targets stay, so must a field that says which of them count."""

from collections.abc import Collection, Iterator

from jaxstream import rules
from jaxstream.inspecting.answers import hides_tokens
from jaxstream.pipeline.node import Node, leaves
from jaxstream.pipeline.traits import FILLER_ROWS, MASKED_ROWS, MASKED_SLOTS, OVERLAPS, Padding, Traits
from jaxstream.pipeline.visits import visits


def check_marks_kept(batches: Node, kept: Collection[str]) -> None:
    """Refuses to keep only these fields, if a loss over them would count slots or rows that it must not."""
    if not rules.applies("lost-mask"):
        return
    traits = batches.traits
    known = {name for spec in batches.specs() for name in spec}
    targets = [name for name in sorted(known) if _is_target(name, traits)]
    # With no field of targets, any field may be trained on, but only what the user masked is sure not to count.
    for target in [name for name in targets if name in kept] if targets else [""]:
        prefix = _prefix(target)
        weights = {f"{prefix}weights", "subword_weights"} | (traits.marks - traits.weights)
        if not target:
            weights |= traits.weights
        if not weights.isdisjoint(kept):
            continue
        usable = weights & known
        for what, marks in _uncounted(batches, target, bool(usable)):
            remedy = sorted(usable) or sorted(marks & known)
            if remedy and marks.isdisjoint(kept):
                best = "weights" if "weights" in remedy else remedy[-1]
                rules.refuse(
                    "lost-mask",
                    f"these batches hold {what}, and select leaves out every field that marks that, so it would be "
                    f"trained on; keep {best!r} too, and use it in the loss",
                )


def _prefix(name: str) -> str:
    """Returns what the names of one corpus's fields start with, such as `chosen/`."""
    return name[: name.rfind("/") + 1]


def _is_target(name: str, traits: Traits) -> bool:
    """Returns whether a loss is taken over this field. `tokens` counts only where a layout made it, unshifted."""
    own = name.removeprefix(_prefix(name))
    return own == "targets" or (own == "tokens" and traits.all_tokens and name in traits.filler)


def _uncounted(batches: Node, target: str, has_weights: bool) -> Iterator[tuple[str, set[str]]]:
    """Yields what the batches hold that must not count, each with the fields other than weights that mark it."""
    traits = batches.traits
    if MASKED_ROWS in traits.hidden:
        yield MASKED_ROWS, {traits.mask_field}
    if MASKED_SLOTS in traits.hidden:
        yield MASKED_SLOTS, set()
    if not target:
        return
    of_padding = {_prefix(target) + "segment_ids"}
    if all(_pads_with_no_token(leaf.traits, target) for leaf in leaves(batches)):
        of_padding.add(target)
    if has_weights and any(hides_tokens(corpus, True) for leaf in leaves(batches) for corpus in leaf.traits.corpora):
        yield "tokens that a loss mask hides", set()
    if OVERLAPS in traits.hidden:
        yield OVERLAPS, set()
    if has_weights and _has_padding(batches):
        yield "padding", of_padding
    if FILLER_ROWS in traits.hidden:
        by_number = {
            name for name, value in traits.filler.items() if name in ("index", "source_id", "documents") and value < 0
        }
        yield FILLER_ROWS, of_padding | by_number | {traits.mask_field}


def _pads_with_no_token(leaf: Traits, target: str) -> bool:
    """Returns whether the padding's id was chosen so that a loss can tell it from every token."""
    pad_id = leaf.filler.get(target, 0)
    if pad_id <= 0:
        return pad_id < 0
    ids = leaf.corpora[-1].ids
    return pad_id == ids["pad_id"] != ids["eos_id"]


def _has_padding(batches: Node) -> bool:
    """The padding of the last of some windows is too rare to matter in an endless run, and only there."""
    for visit in visits(batches, 0, batches.end):
        padding = Padding.NONE if visit.node.parents else visit.node.traits.padding
        reaches_last_row = batches.size is not None and visit.stop == visit.node.end
        if padding == Padding.ANY or (padding == Padding.LAST_ROW and reaches_last_row):
            return True
    return False

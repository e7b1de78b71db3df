"""The end of `prepare`: the tasks' receipts become a manifest, and the user hears what was made."""

import logging
import sys
from collections import Counter
from typing import Any

import numpy as np

from jaxstream.corpus import kept
from jaxstream.corpus.claim import Claim
from jaxstream.preparing.tasks import Preparation, Receipt
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import DataError

NO_BOS = (
    "the tokenizer %s normally starts a text with BOS, and these documents have none; "
    "give add_bos=True (--add-bos) to add it, or add_bos=False to confirm"
)

_PERCENTILES = (50, 90, 99, 100)
_WARNINGS = {
    "kept_empty": "%d empty lines or texts were kept as documents; skip_empty leaves them out",
    "skipped_missing": "%d records with no text were skipped",
    "no_answer": "%d conversations have no assistant turn to train on, and were kept; skip_empty leaves them out",
}

log = logging.getLogger("jaxstream")


def finish(
    claim: Claim,
    preparation: Preparation,
    receipts: list[Receipt],
    files: int,
    origin: Any,
    ask_of_bos: bool,
    show: bool,
) -> None:
    folder, coder, recipe = preparation.folder, preparation.tokenizer, preparation.recipe
    counts = _total(receipts, "counts")
    shards = [shard for receipt in receipts for shard in receipt["shards"]]
    if counts["skipped_missing"] and not shards:
        raise DataError(f"none of the records has text in {' and '.join(map(repr, recipe.text_fields))}")
    lack_bos = counts.pop("no_bos", 0)
    details: dict[str, Any] = {
        "eos_id": recipe.eos_id,
        "bos_id": recipe.bos_id,
        "pad_id": coder.pad_id,
        "tokenizer": coder.name,
        "tokenizer_file": coder.saved and coder.saved[0],
        "vocab_size": coder.vocab_size and max(coder.vocab_size, (recipe.eos_id or 0) + 1, (recipe.bos_id or 0) + 1),
        "prepared": {"files": files, "skipped_empty" if recipe.skip_empty else "kept_empty": 0, **counts},
        "starts_with_bos": recipe.add_bos,
        "trained_tokens": sum(receipt["trained_tokens"] for receipt in receipts),
        "length_percentiles": _percentiles(receipts),
        "made_from": origin,
    }
    if preparation.max_lines == sum(receipt["documents"] for receipt in receipts):
        details["max_lines"] = preparation.max_lines  # The text may go on, and so may a file of its alignments.
    if recipe.keep:
        details["kept"] = kept.section(recipe.keep, [part for receipt in receipts for part in receipt["kept"]])
    before = 0
    for receipt in receipts:
        if receipt["first_other_spaces"] is not None:
            details.setdefault("first_other_spaces", before + receipt["first_other_spaces"])
        before += receipt["documents"]
    if coder.saved:
        folder.write(*coder.saved)
    claim.commit(shards, details)
    if not shards:
        log.warning("the inputs hold no documents, so the corpus %s is empty", shown(folder.url))
    for name, message in _WARNINGS.items():
        if counts[name]:
            log.warning(message, counts[name])
    documents, present = sum(shard["documents"] for shard in shards), _total(receipts, "kept_values")
    for name in recipe.keep:
        if present[name] < documents:
            log.warning(
                "%d of the %d documents have no value in the kept field %r", documents - present[name], documents, name
            )
    if lack_bos and ask_of_bos:
        log.warning(NO_BOS, coder.name)
    if lines := described({**details, "tokens": sum(shard["tokens"] for shard in shards)}):
        log.info("%s", line := "; ".join(f"{name}: {text}" for name, text in lines.items()))
        if show:
            print(line, file=sys.stderr)


def _total(receipts: list[Receipt], name: str) -> Counter[Any]:
    total: Counter[Any] = Counter()
    for receipt in receipts:
        total.update(receipt[name])
    return Counter({key: count for key, count in sorted(total.items()) if count})


def _percentiles(receipts: list[Receipt]) -> dict[str, int]:
    """For each percentage, the least length that so many of the documents do not exceed."""
    counted = sorted((int(length), count) for length, count in _total(receipts, "lengths").items())
    if not counted:
        return {}
    within = np.cumsum([count for _, count in counted])
    return {str(p): counted[np.searchsorted(within * 100, within[-1] * p)][0] for p in _PERCENTILES}


def described(manifest: dict[str, Any]) -> dict[str, str]:
    """The share of trained tokens and the lengths, in words, if the manifest has them."""
    if not (manifest.get("tokens") and (percentiles := manifest.get("length_percentiles"))):
        return {}
    return {
        "trained": f"{manifest['trained_tokens'] / manifest['tokens']:.1%} of the tokens",
        "lengths": ", ".join(f"{percent}% within {length:,}" for percent, length in percentiles.items()),
    }

"""The end of `prepare`: the tasks' receipts are checked and become a manifest, and the user hears what was made."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.corpus import kept
from jaxstream.preparing.inputs import Inputs
from jaxstream.preparing.lineup import joined_hash, pairing_section
from jaxstream.preparing.recipe import Recipe
from jaxstream.preparing.specials import Spelled
from jaxstream.preparing.tasks import Receipt
from jaxstream.storage.files import DataError

_PERCENTILES = (50, 90, 99, 100)
_COUNTED = {
    "filtered_out": "records left out by where",
    "mapped": "records mapped",
    "skipped_empty": "empty records left out",
    "kept_empty": "empty lines or texts kept",
}

log = logging.getLogger("jaxstream")


class Report:
    """What all the tasks of a run made."""

    def __init__(self, recipe: Recipe, receipts: list[Receipt]) -> None:
        self._recipe = recipe
        self._receipts = receipts
        self._counts = self._total("counts")
        self._documents = sum(receipt["documents"] for receipt in receipts)
        self.shards = [shard for receipt in receipts for shard in receipt["shards"]]

    def _total(self, name: str) -> Counter[Any]:
        total: Counter[Any] = Counter()
        for receipt in self._receipts:
            total.update(receipt[name])
        return Counter({key: count for key, count in sorted(total.items()) if count})

    def check(self) -> None:
        """Raises for the faults that show only once all the records have been seen."""
        recipe = self._recipe
        records = sum(receipt["records"] for receipt in self._receipts)
        if self._counts["skipped_missing"] and not self._documents:
            raise DataError(f"none of the records has text in {' and '.join(map(repr, recipe.text_fields))}")
        if records and not self._documents:
            cause = "where passes none" if self._counts["filtered_out"] == records else "skip_empty leaves none"
            rules.refuse("empty", f"{cause} of the {records} records, so the corpus would be empty")
        if recipe.has_loss_mask and self._counts["no_answer"] == self._documents > 0:
            rules.refuse(
                "empty",
                "no conversation has an assistant turn to train on; name the role 'assistant', or for prompts to "
                "generate from, give template_variables={'add_generation_prompt': True}",
            )
        sum((Spelled(*receipt["spelled"]) for receipt in self._receipts), Spelled()).check_rare(self._documents)
        present = self._total("kept_fields")
        for name in recipe.kept_names:
            if self._documents and not present[name]:
                raise DataError(f"keep names the field {name!r}, which none of the records has")

    def details(self, inputs: Inputs, max_lines: int | None, made_from: dict[str, Any]) -> dict[str, Any]:
        """Returns what the manifest says beside the shards."""
        recipe = self._recipe
        empty = "skipped_empty" if recipe.skip_empty else "kept_empty"
        details: dict[str, Any] = {
            **recipe.tokenizer_details(),
            "prepared": {"files": len(inputs.given_places), empty: 0, **self._counts},
            "starts_with_bos": bool(recipe.prefix),
            "trained_tokens": sum(receipt["trained_tokens"] for receipt in self._receipts),
            "length_percentiles": self._percentiles(),
            "made_from": made_from,
        }
        if max_lines == self._documents:
            details["max_lines"] = max_lines  # The text may go on, and so may a file of its alignments.
        if recipe.kept_names:
            parts = [part for receipt in self._receipts for part in receipt["kept"]]
            details["kept"] = kept.section(recipe.kept_names, parts)
        pairing = self._pairing(inputs)
        if pairing:
            details["pairing"] = pairing
        return details

    def _pairing(self, inputs: Inputs) -> dict[str, str]:
        left_out = 0
        records = 0
        for receipt in self._receipts:
            left_out = joined_hash(left_out, records, receipt["left_out"])
            records += receipt["records"]
        of_parts = [count for receipt in self._receipts for count in receipt["records_of_parts"]]
        return pairing_section(left_out, inputs.given_places, inputs.records_of_files(of_parts))

    def _percentiles(self) -> dict[str, int]:
        """Returns, for each percentage, the least length that so many of the documents do not exceed."""
        counted = sorted((int(length), count) for length, count in self._total("lengths").items())
        if not counted:
            return {}
        within = np.cumsum([count for _, count in counted])
        return {str(p): counted[np.searchsorted(within * 100, within[-1] * p)][0] for p in _PERCENTILES}

    def tell(self, details: dict[str, Any], show: bool) -> None:
        """Logs what was made, and with `show` also prints it."""
        counts = self._counts
        if counts["skipped_missing"]:
            log.warning("%d records with no text were skipped", counts["skipped_missing"])
        if counts["no_answer"] and self._recipe.has_loss_mask:
            log.warning(
                "%d conversations have no assistant turn to train on, so they only take up room in the batches; "
                "skip_empty leaves them out",
                counts["no_answer"],
            )
        figures = described({**details, "tokens": sum(shard["tokens"] for shard in self.shards)})
        lines = [f"{name}: {text}" for name, text in figures.items()] or ["the corpus has no tokens"]
        lines += [f"{counts[name]:,} {words}" for name, words in _COUNTED.items() if counts[name]]
        values = self._total("kept_values")
        for name in self._recipe.kept_names:
            lacking = self._documents - values[name]
            if lacking:
                lines.append(
                    f"{lacking:,} of the {self._documents:,} documents have no value in the kept field {name!r}"
                )
        log.info("%s", "; ".join(lines))
        if show:
            print("; ".join(lines), file=sys.stderr)


def described(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Returns the share of trained tokens and the lengths, in words, if the manifest has them."""
    percentiles = manifest.get("length_percentiles")
    if not (manifest.get("tokens") and percentiles):
        return {}
    return {
        "trained": f"{manifest['trained_tokens'] / manifest['tokens']:.1%} of the tokens",
        "lengths": ", ".join(f"{percent}% within {length:,}" for percent, length in percentiles.items()),
    }

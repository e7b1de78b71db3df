"""Reads and edits the content of a Hugging Face tokenizer.json."""

from typing import Any


def frame_of(processor: dict[str, Any] | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the ids that a post-processor puts before a text and after it, in the layouts of either version."""
    processor = processor or {}
    if "cls" in processor:
        return (processor["cls"][1],), (processor["sep"][1],)
    before: list[int] = []
    after: list[int] = []
    for inner in processor.get("processors", ()):
        inner_before, inner_after = frame_of(inner)
        before[:0] = inner_before
        after += inner_after
    side = before
    for piece in processor.get("single") or ():
        if "Sequence" in piece or "seq" in piece:
            side = after
        elif "SpecialToken" in piece:
            side += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        else:
            side += piece["ids"]
    return tuple(before), tuple(after)


def added_tokens(
    described: dict[str, Any], config: dict[str, Any], known: dict[str, int], declared: set[str]
) -> list[dict[str, Any]]:
    """Returns the added tokens as transformers loads them: with the config's own, and those that it declares."""
    added = {token["content"]: token for token in described.get("added_tokens") or ()}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    for id, token in (config.get("added_tokens_decoder") or {}).items():
        added.setdefault(token["content"], {"id": int(id), **plain, **token})
    for content in added:
        if not isinstance(content, str):
            raise ValueError(f"it has the added token {content!r:.60}, which is not text")
    for token in sorted(declared):
        if token in added or token in known:
            added[token] = {"id": known.get(token), "content": token, **plain, **added.get(token, {}), "special": True}
    return sorted(added.values(), key=lambda token: token["id"])


def rename(described: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Gives special tokens other names, so that text cannot spell them.

    The library's `encode_special_tokens` is not enough: it hands the text to the model, and where the model's own
    vocabulary lists `</s>`, as every Unigram's does, the model gives the special id all the same.
    """
    model = described["model"]
    for token in described["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    if isinstance(model["vocab"], list):
        for entry in model["vocab"]:
            entry[0] = aliases.get(entry[0], entry[0])
        return described
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    listed = aliases.keys() & model["vocab"].keys()
    for token in listed:
        model["vocab"][aliases[token]] = model["vocab"].pop(token)
    if listed and model.get("merges"):
        prefix = model.get("continuing_subword_prefix") or ""
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            merge
            for merge, (a, b) in zip(model["merges"], pairs, strict=True)
            if a not in listed and b not in listed and a + b.removeprefix(prefix) not in listed
        ]
    return described

"""Loads a Hugging Face tokenizer from a model's name, its folder, a file or an object."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from jaxstream import checks
from jaxstream.tokenizing.filekinds import other_tokenizer_file
from jaxstream.tokenizing.huggingface import ROLES, HuggingFace, Read


def _json(data: bytes | str | None) -> dict[str, Any]:
    data = data.decode("utf-8-sig") if isinstance(data, bytes) else data
    return {} if data is None else dict(orjson.loads(data))


def from_text(name: str, text: bytes | str, config: dict[str, Any] | None = None) -> HuggingFace:
    return HuggingFace(name, _json(text), config or {})


def from_transformers(given: Any) -> HuggingFace:
    config = {role: getattr(given, role) for role in ROLES} | given.special_tokens_map
    config["chat_template"] = given.chat_template
    return from_text(Path(given.name_or_path).name, given.backend_tokenizer.to_str(), config)


def _from_folder(folder: Path, name: str) -> bytes | None:
    return (folder / name).read_bytes() if (folder / name).is_file() else None


def _from_hub(model: str, snapshot: Path, name: str) -> bytes | None:
    """Reads a file of the commit whose folder in the Hub's cache is `snapshot`, or returns None if it has none."""
    hub = checks.extra("huggingface_hub", "tokenizers")
    try:
        return Path(hub.hf_hub_download(model, name, revision=snapshot.name)).read_bytes()
    except (
        hub.errors.LocalEntryNotFoundError
    ) as error:  # The client raises this for any failure, so the file may exist.
        response = getattr(error.__cause__, "response", None)  # A mirror's 404 lacks the Hub's own header.
        was_absent = hub.try_to_load_from_cache(model, name, revision=snapshot.name) is not None
        is_known_absent = was_absent or getattr(response, "status_code", None) == 404
        is_whole_offline = hub.constants.HF_HUB_OFFLINE and (snapshot / "tokenizer_config.json").exists()
        if is_known_absent or is_whole_offline:
            return None
        raise ConnectionError(
            f"the Hub cannot be reached to learn whether {model} has {name}; try again, or give a folder that holds "
            "all of the tokenizer's files"
        ) from error
    except hub.errors.EntryNotFoundError:
        return None


def _tokenizer_file(path: Path) -> dict[str, Any]:
    """Returns the content of a local tokenizer.json, or says what the file is instead."""
    if not path.exists() and path.name == "tokenizer.json":
        for other in sorted([*path.parent.glob("*.model"), *path.parent.glob("*.tiktoken")]):
            kind = other_tokenizer_file(other.read_bytes())
            if kind:
                raise ValueError(f"it has no tokenizer.json, and {other.name} is {kind}")
    data = path.read_bytes()
    kind = other_tokenizer_file(data)
    if kind:
        raise ValueError(f"it is {kind}")
    if path.suffix.lower() in (".txt", ".tsv"):
        raise ValueError("it is no tokenizer.json; for a list of words, give js.Vocabulary.load(file) (--vocabulary)")
    described = _json(data)
    if not isinstance(described.get("model"), dict):
        raise ValueError("it describes no model, as a tokenizer.json does; give the model's name or folder")
    return described


def load(given: str | os.PathLike[str]) -> HuggingFace:
    """Loads a model's name, its folder, or a tokenizer file. A file named tokenizer.json has its config beside it."""
    checks.extra("tokenizers", "tokenizers")
    if "://" in str(given):  # It is not shown, as it may be signed.
        raise ValueError("a tokenizer cannot be a URL; give the model's name, or download its files")
    path = Path(given, "tokenizer.json") if os.path.isdir(given) else Path(given)
    is_local = path.exists() or path.suffix.lower() == ".json"
    read: Read
    try:
        if is_local:
            described = _tokenizer_file(path)
            read = partial(_from_folder, path.parent)
        else:
            cached = Path(checks.extra("huggingface_hub", "tokenizers").hf_hub_download(str(given), "tokenizer.json"))
            described = _json(cached.read_bytes())
            read = partial(_from_hub, str(given), cached.parent)
        if is_local and path.name != "tokenizer.json":
            return HuggingFace(path.name, described, {})
        config = _json(read("tokenizer_config.json"))
        if "eos_token" not in config:
            config = _json(read("special_tokens_map.json")) | config
        return HuggingFace(path.name if is_local else str(given), described, config, read)
    except ConnectionError:
        raise
    except Exception as error:  # The hub's client has many kinds, and so has a file of another shape.
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the tokenizer {given}: {reason}") from error

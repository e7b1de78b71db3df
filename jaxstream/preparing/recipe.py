"""The options that decide what a record becomes, checked and settled once."""

import datetime
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxstream import checks
from jaxstream.saved.recipe import chat_text, options_text, template_text
from jaxstream.sources.tables.block import TEXT, Fields
from jaxstream.sources.tables.paths import Name
from jaxstream.tokenizing.chat.messages import RECORD_FIELDS
from jaxstream.tokenizing.chat.rendering import TRAIN_ON, Chat
from jaxstream.tokenizing.chat.templates import templates_of
from jaxstream.tokenizing.encoding import Tokenizer
from jaxstream.tokenizing.identity import function_identity
from jaxstream.tokenizing.tokenizers import as_tokenizer

RecordFunction = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a record's tokens. It can be pickled, for workers."""

    tokenizer: Tokenizer
    field: Name
    """This field holds the text or, if there is a `chat`, the messages."""
    prompt_field: Name | None
    chat: Chat | None
    has_loss_mask: bool
    prefix: tuple[int, ...]
    """These ids start each document."""
    suffix: tuple[int, ...]
    """These ids end each document."""
    add_eos: bool
    read_as_ids: tuple[str, ...]
    """Where a record spells one of these special tokens, it gets the token's id."""
    watches_special_tokens: bool
    """The user has not said how to read special tokens, so they must be rare."""
    skip_empty: bool
    skip_missing: bool
    keep: tuple[Name, ...]
    where: RecordFunction | None
    map: RecordFunction | None

    @property
    def text_fields(self) -> tuple[Name, ...]:
        return (self.field,) if self.prompt_field is None else (self.prompt_field, self.field)

    @property
    def kept_names(self) -> list[str]:
        """The corpus knows its kept fields by these names."""
        return list(map(str, self.keep))

    @property
    def fields(self) -> Fields:
        """These fields are taken from a record, after any `map`."""
        return Fields(self.text_fields + self.keep, RECORD_FIELDS if self.chat else ())

    @property
    def fields_to_read(self) -> Fields:
        """A table is asked for these fields."""
        if self.map is not None:
            return Fields((), self.keep, whole=True)
        return Fields(self.fields.required, self.fields.optional, whole=self.where is not None)

    def tokenizer_details(self) -> dict[str, Any]:
        """Returns what a manifest says of the tokenizer."""
        tokenizer = self.tokenizer
        largest_added = max(tokenizer.eos_id or 0, tokenizer.bos_id or 0)
        return {
            "eos_id": tokenizer.eos_id,
            "bos_id": tokenizer.bos_id,
            "pad_id": tokenizer.pad_id,
            "tokenizer": tokenizer.name,
            "tokenizer_file": tokenizer.saved and tokenizer.saved[0],
            "vocab_size": tokenizer.vocab_size and max(tokenizer.vocab_size, largest_added + 1),
        }

    def function_identities(self) -> list[str | None]:
        """Returns a hash of `where` and one of `map`, or nothing if there is neither."""
        if self.where is None and self.map is None:
            return []
        return [function_identity(self.where), function_identity(self.map)]

    def options_text(self, max_lines: int | None, shard_bytes: int) -> str:
        """Returns a text that is equal for two runs whose options agree. It leaves out the functions."""
        tokenizer = self.tokenizer
        options = {
            "field": self.field,
            "prompt_field": self.prompt_field,
            "chat": self.chat and _chat_text(self.chat),
            "masked": self.has_loss_mask,
            "bos_id": tokenizer.bos_id,
            "eos_id": tokenizer.eos_id,
            "pad_id": tokenizer.pad_id,
            "add_bos": bool(self.prefix),
            "add_eos": self.add_eos,
            "skip_empty": self.skip_empty,
            "skip_missing": self.skip_missing,
            "keep": self.keep,
            "max_lines": max_lines,
            "shard_bytes": shard_bytes,
        }
        later = {
            "prefix": None if self.prefix in ((), (tokenizer.bos_id,)) else self.prefix,
            "suffix": None if self.suffix in ((), (tokenizer.eos_id,)) else self.suffix,
            "special_tokens": self.read_as_ids or None,
        }
        return options_text(options, later)


def _chat_text(chat: Chat) -> str:
    templates = {name: template_text(each.source, each.variables, each.date) for name, each in chat.templates.items()}
    return chat_text(templates, chat.markers, chat.train_on)


def recipe_of(
    *,
    tokenizer: Any,
    field: Name | None,
    prompt_field: Name | None,
    messages_field: Name | None,
    chat_template: str | os.PathLike[str] | None,
    template_variables: Mapping[str, Any] | None,
    date: datetime.date | str | None,
    train_on: str,
    add_bos: bool | None,
    add_eos: bool,
    bos_id: int | None,
    eos_id: int | None,
    special_tokens: str | Iterable[str] | None,
    keep: Name | Iterable[Name],
    skip_empty: bool,
    skip_missing: bool,
    where: RecordFunction | None,
    map: RecordFunction | None,
) -> Recipe:
    """Checks the arguments of `prepare` that have these names, and loads the tokenizer."""
    is_chat = messages_field is not None
    if is_chat and field is not None:
        raise ValueError("give field for text or messages_field for conversations, not both")
    if not is_chat and (chat_template, template_variables, date) != (None, None, None):
        raise ValueError("chat_template, template_variables and date go with messages_field")
    for name, function in {"where": where, "map": map}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of one record, not {function!r:.60}")
    checks.choice("train_on", train_on, TRAIN_ON)
    add_bos = None if add_bos is None else checks.flag("add_bos", add_bos)
    add_eos = checks.flag("add_eos", add_eos) and not is_chat

    coder = as_tokenizer(tokenizer)
    suffix = _settle_end(coder, checks.token_id("eos_id", eos_id), add_eos, is_framed=add_bos is not False)
    prefix = _settle_start(coder, checks.token_id("bos_id", bos_id), add_bos, is_chat)
    special_tokens = _special_tokens(special_tokens)
    known = sorted(coder.markers if is_chat else coder.special_tokens)
    listed = known if special_tokens == "ids" else special_tokens if isinstance(special_tokens, list) else []
    read_as_ids = tuple(token for token in known if token in listed)
    chat = None
    if is_chat:
        templates = templates_of(coder, chat_template, template_variables, date)
        chat = Chat(templates, tuple(coder.markers), train_on, read_as_ids)
    else:
        coder.read_as_ids(read_as_ids)
    for token in listed:
        # An added token that is not special, such as <think> in some models, always gets its id.
        if token not in known and len(coder.encode([token])[0]) != 1:
            raise ValueError(f"special_tokens has {token!r}, but those of {coder.name} are {known!s:.300}")
    return Recipe(
        tokenizer=coder,
        field=next(name for name in (messages_field, field, TEXT) if name is not None),
        prompt_field=prompt_field,
        chat=chat,
        has_loss_mask=train_on != "all" and (is_chat or prompt_field is not None),
        prefix=prefix,
        suffix=suffix,
        add_eos=add_eos,
        read_as_ids=read_as_ids,
        watches_special_tokens=special_tokens is None,
        skip_empty=bool(skip_empty),
        skip_missing=checks.flag("skip_missing", skip_missing),
        keep=tuple(dict.fromkeys([keep] if isinstance(keep, str | int) else keep)),
        where=where,
        map=map,
    )


def _settle_end(tokenizer: Tokenizer, eos_id: int | None, add_eos: bool, is_framed: bool) -> tuple[int, ...]:
    """Sets the tokenizer's EOS, and returns the ids that end a text: the tokenizer's own, with one EOS among them."""
    suffix = tokenizer.suffix if is_framed else ()
    if eos_id is not None:
        suffix = tuple(eos_id if id == tokenizer.eos_id else id for id in suffix)
        tokenizer.choose_eos(eos_id)
    if not add_eos:
        return ()
    tokenizer.check_eos()
    return suffix if tokenizer.eos_id is None or tokenizer.eos_id in suffix else (*suffix, tokenizer.eos_id)


def _settle_start(tokenizer: Tokenizer, bos_id: int | None, add_bos: bool | None, is_chat: bool) -> tuple[int, ...]:
    """Sets the tokenizer's BOS, and returns the ids that start a document. A chat template writes its own."""
    is_framed = bool(tokenizer.prefix) and add_bos is not False and not is_chat
    if bos_id is not None:
        tokenizer.bos_id = bos_id
    elif is_framed:
        tokenizer.bos_id = tokenizer.prefix[0]  # A decoder starts from this one, whatever the config calls BOS.
        return tokenizer.prefix
    if not (add_bos or is_framed):
        return ()
    if tokenizer.bos_id is None:
        raise ValueError(f"the tokenizer {tokenizer.name} has no BOS token to add; give bos_id")
    return (tokenizer.bos_id,)


def _special_tokens(given: Any) -> str | list[str] | None:
    if given is None or (isinstance(given, str) and given in ("text", "ids")):
        return given
    listed: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(token, str) for token in listed):
        raise ValueError(f"special_tokens is {given!r}; use 'text', 'ids', or a list of the tokens to read as ids")
    return listed

"""Tells whether a corpus was made from the inputs, tokenizer and options at hand."""

import logging
import uuid
from typing import Any

import numpy as np

from jaxstream.corpus.claim import current_manifest
from jaxstream.corpus.corpus import tokens_of
from jaxstream.corpus.opening import open_tokens
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import digest
from jaxstream.preparing.documents import tokenized
from jaxstream.preparing.inputs import Inputs
from jaxstream.preparing.recipe import Recipe
from jaxstream.preparing.specials import Spelled
from jaxstream.preparing.tasks import Preparation
from jaxstream.preparing.watched import WatchedFiles
from jaxstream.saved.recipe import OPTIONS_PREFIX, REVISION
from jaxstream.storage.addresses import shown
from jaxstream.storage.indexcache import cached_bytes
from jaxstream.tokenizing.namedfiles import named_files

_PHRASES = {"tokenizer": "another tokenizer", "functions": "another where or map", "options": "other options"}

log = logging.getLogger("jaxstream")


class Request:
    """Hashes of what `prepare` was asked for, so that no path or signed URL reaches the manifest.

    A hash is None if it is of a function that cannot be compared.
    """

    def __init__(self, recipe: Recipe, inputs: Inputs, max_lines: int | None) -> None:
        self._inputs = inputs
        tokenizer = recipe.tokenizer.identity()
        options = recipe.options_text(max_lines, inputs.shard_bytes)
        self._hashes = {
            "tokenizer": tokenizer and digest(tokenizer),
            "options": digest(OPTIONS_PREFIX, options, *inputs.formats),
        }
        functions = recipe.function_identities()
        if functions:
            self._hashes["functions"] = None if None in functions else digest(*map(str, functions))
        searched = [] if None in self._hashes.values() else [recipe.where, recipe.map, recipe.tokenizer.function]
        self.watched = WatchedFiles([file for function in searched for file in named_files(function)])

    def key(self) -> str:
        """Returns a name for the work of this request, which no other request shares."""
        return digest(REVISION, *(part or uuid.uuid4().hex for part in self._hashes.values()))

    def made_from(self) -> dict[str, Any]:
        """Returns the manifest's section. It reads whatever is left of an iterable."""
        section = {"inputs": self._inputs.identity(), **self._hashes, "revision": REVISION}
        files = self.watched.untouched()
        return {**section, "files": files} if files else section

    def is_met(self, preparation: Preparation, progress: bool) -> bool:
        """Returns whether the output holds the corpus that is wanted, and raises if it holds another."""
        manifest = current_manifest(preparation.folder)
        if manifest is None:
            return False
        reason = self._difference(manifest, preparation.recipe)
        if reason is None and manifest["made_from"].get("revision") != REVISION:
            reason = self._correction(preparation, progress)
        url = shown(preparation.folder.url)
        if reason is not None:
            raise FileExistsError(
                f"{url} is a corpus already, and {reason}; to replace it, pass overwrite, or to use it as it is, "
                "open it with open_tokens"
            )
        log.info("%s is up to date", url)
        return True

    def _difference(self, manifest: dict[str, Any], recipe: Recipe) -> str | None:
        saved = manifest.get("made_from")
        if not isinstance(saved, dict) or not isinstance(saved.get("files", {}), dict):
            return "it does not say what it was made from"
        if None in self._hashes.values():
            return "a function that uses what cannot be pickled cannot be compared with its own"
        changed = [phrase for name, phrase in _PHRASES.items() if saved.get(name) != self._hashes.get(name)]
        files = self.watched.changed(saved.get("files", {}))
        if files and not changed:
            return f"a file that where, map or the tokenizer names has changed since it was made ({', '.join(files)})"
        if not changed:  # Only now is an iterable read.
            return None if saved.get("inputs") == self._inputs.identity() else "it was made with other inputs"
        lacks_bos = recipe.prefix and not manifest.get("starts_with_bos")
        return f"it was made with {' and '.join(changed)}" + (", as by add_bos=False" if lacks_bos else "")

    def _correction(self, preparation: Preparation, progress: bool) -> str | None:
        """A corpus of another revision stands only if this one gives the same tokens. The verdict is cached."""
        corpus = tokens_of(open_tokens(preparation.folder.url, store=preparation.folder.store))

        def compare() -> bytes:
            return b"alike" if _gives_same_tokens(preparation, self._inputs, corpus, progress) else b"different"

        key = f"prepared {corpus.cache_key()} {self.key()} {self._inputs.identity()}"
        if cached_bytes(key, compare, preparation.folder.store) == b"alike":
            return None
        return "another release made it, with other tokens or loss masks than this one gives"


def _gives_same_tokens(preparation: Preparation, inputs: Inputs, corpus: Tokens, progress: bool) -> bool:
    """Tokenizes the inputs again, and writes nothing.

    Revision 2 corrected single records only among conversations, the words of a vocabulary, and delimited text. Any
    other corpus, which may be vast, is judged by its first block.
    """
    from tqdm import tqdm

    recipe = preparation.recipe
    is_delimited = not {"csv", "tsv", "plain-tsv"}.isdisjoint(inputs.formats)
    reads_all = recipe.chat is not None or recipe.tokenizer.name == "vocabulary" or is_delimited
    blocks = (block for task in inputs.tasks() for block in preparation.blocks(task.parts, task.limit))
    spelled = Spelled()
    documents = 0
    start = 0
    with tqdm(desc="comparing", total=inputs.size, unit="B", unit_scale=True, delay=2, disable=not progress) as bar:
        for block in blocks:
            made = tokenized(recipe, block)
            chunk = made.chunk
            place = (np.array([start]), np.array([len(chunk.tokens)]))
            start += len(chunk.tokens)
            if start > corpus.count or not np.array_equal(corpus.read(*place), chunk.tokens):
                return False
            if chunk.loss_mask is not None and not np.array_equal(corpus.trained(*place), chunk.loss_mask):
                return False
            spelled += made.spelled
            documents += len(chunk.lengths)
            bar.update(block.size)
            if not reads_all:
                break
    spelled.check_rare(documents)
    return not reads_all or (start, documents) == (corpus.count, len(corpus))

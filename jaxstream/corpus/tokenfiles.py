"""What `open_tokens` tells the finder: that a manifest stands for its folder, and an index for its token file."""

from typing import Any

from jaxstream.corpus.formats import native, token_formats
from jaxstream.saved.manifests import FILE_NAME, SHARD_NAME
from jaxstream.storage.addresses import Paths, as_urls, shown, split_query
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.finder import Finder, Match, check_found
from jaxstream.storage.kinds import clutter_among
from jaxstream.storage.listing import Listing

_FORMATS = token_formats()
_TOKEN_SUFFIXES = tuple(suffix for module in _FORMATS for suffix in module.SUFFIXES)
_COMPANION_SUFFIXES = (*(suffix for module in _FORMATS for suffix in module.COMPANIONS), ".json")
_TOKENS_BY_INDEX = {module.INDEX: module.SUFFIXES[0] for module in _FORMATS if hasattr(module, "INDEX")}
_USUAL = " or ".join(sorted(set(_TOKEN_SUFFIXES)))


class TokenFiles:
    """The token files and our manifests at some paths, in order. `manifests` holds the content of the latter."""

    def __init__(self, paths: Paths, store: Store) -> None:
        check_found(paths)
        self.manifests: dict[File, dict[str, Any]] = {}
        self._finder = Finder(_without_companions(as_urls(paths)), store, expand=self._expand)
        self.name = self._finder.name
        self.files = self._finder.files(_is_usual, _USUAL, any_name=True)

    def beside(self, file: File, url: str) -> File | None:
        return _beside(self._finder.listing, file, url)

    def _expand(self, listing: Listing, path: str) -> Match:
        """Returns the files of one path, less indexes and whatever a manifest lists."""
        path = _indexed_by(path) or path
        try:
            root, files = listing.expand(path, FILE_NAME)
        except (FileNotFoundError, PermissionError):
            by_stem = (listing.file(path + suffix, guess=True) for suffix in _TOKENS_BY_INDEX.values())
            file = None if split_query(path)[1] else next(filter(None, by_stem), None)
            if file is None:
                raise
            return Match(file.url, path.rpartition("/")[0], [file])
        read = {file: native.read_manifest(file) for file in files if file.url.endswith(f"/{FILE_NAME}")}
        if len(read) == len(files) and not any(read.values()):
            root, files = listing.expand(path)  # The manifest is another program's.
        ours = {file: manifest for file, manifest in read.items() if manifest}
        self.manifests.update(ours)
        corpora = {file.url.rpartition("/")[0] for file in ours}
        names = Match(path, root, files).names
        clutter = clutter_among(names)
        urls = {file.url for file in files}
        kept = []
        for file, name in zip(files, names, strict=True):
            folder, _, last = file.url.rpartition("/")
            if name in clutter or (folder in corpora and file not in ours):
                continue
            if SHARD_NAME.fullmatch(last):
                raise DataError(
                    f"{file.url} is part of a jaxstream corpus: open its folder. If that has no {FILE_NAME}, "
                    "it was never finished; write or prepare it again"
                )
            if file in ours or not last.lower().endswith(_COMPANION_SUFFIXES):
                kept.append(file)
            elif root == path:
                _check_paired(listing, file, urls)
        # Files with other endings are tokens only when they are named, by themselves or by a pattern.
        if not kept or (root == path and not any(_is_usual(file.url) for file in kept)):
            raise DataError(
                f"{shown(path)} holds no corpus: no {FILE_NAME}, and no {_USUAL} file. "
                "For Parquet or Arrow files, pass column="
            )
        return Match(shown(path), root, kept)


def _is_usual(url: str) -> bool:
    return url.lower().endswith((*_TOKEN_SUFFIXES, f"/{FILE_NAME}"))


def _stem(url: str, suffixes: tuple[str, ...]) -> str | None:
    return next((url[: -len(suffix)] for suffix in suffixes if url.lower().endswith(suffix)), None)


def _without_companions(urls: list[str]) -> list[str]:
    """A shell's glob lists each index beside its tokens, and the pair must count once."""
    stems = {_stem(url, _TOKEN_SUFFIXES) for url in urls} - {None}
    return [url for url in urls if _stem(url, _COMPANION_SUFFIXES) not in stems]


def _beside(listing: Listing, file: File, url: str) -> File | None:
    """Returns the file at `url`, in the folder of `file`. An address with a query, as a signed one has, has none."""
    path, query = split_query(file.address)
    return None if query else listing.file(f"{path.rpartition('/')[0]}/{url.rpartition('/')[2]}", guess=True)


def _indexed_by(url: str) -> str | None:
    """Returns the token file, if `url` is an index that cannot do without it. Its ending takes the index's case."""
    for index, tokens in _TOKENS_BY_INDEX.items():
        if url.lower().endswith(index):
            return url[: -len(index)] + (tokens.upper() if url[-len(index) :].isupper() else tokens)
    return None


def _check_paired(listing: Listing, index: File, urls: set[str]) -> None:
    """Refuses an index whose token file is missing, since the corpus would be short without a word."""
    tokens = _indexed_by(index.url)
    if tokens:
        stem, _, suffix = tokens.rpartition(".")
        lower = f"{stem}.{suffix.lower()}"
        if lower not in urls and not _beside(listing, index, f"{stem}.{suffix.upper()}"):
            raise DataError(f"{lower} is missing")

"""Tells what a file plainly is, from its first bytes or its name."""

import codecs
import re

from jaxstream.storage.files import DataError, File

# Text and raw tokens can begin with any two or three bytes by chance, so each pattern fixes four or more,
# and those that are letters go on to something that is not text.
_SIGNATURES = {
    "a tar archive": rb".{257}ustar(\x0000|  \x00)",
    "a zip archive": rb"PK(\x03\x04|\x05\x06\x00\x00|\x07\x08PK)",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a Parquet file": rb"PAR1\x15",
    "an Arrow file": rb"ARROW1\x00\x00|\xff\xff\xff\xff.{2}\x00\x00[\x10\x14]\x00\x00\x00",
    "an HDF5 file": rb"\x89HDF\r\n\x1a\n",
    "an SQLite database": rb"SQLite format 3\x00",
    "a NumPy .npy file": rb"\x93NUMPY",
    "a safetensors file": rb'.{4}\x00{4}\{"[ -~]{1,200}":\{"',
    "a Megatron index": rb"MMIDIDX\x00\x00",
    "a Git LFS pointer": rb"version https://git-lfs\.github\.com/spec/",
    "a gzip file": rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00\x02\x04][\x00-\x0d\x13\xff]",
    "a zstd file": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\x00\x00\x00",
    "an xz file": rb"\xfd7zXZ\x00",
    "a bz2 file": rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)",
    "an LZ4 file": rb"\x04\x22\x4d\x18[\x40-\x7f]",
    "a PDF file": rb"%PDF-\d\.\d\s+%[\x80-\xff]",
    "a PNG image": rb"\x89PNG\r\n\x1a\n",
    "a JPEG image": rb"\xff\xd8\xff.{3}(JFIF|Exif)\x00",
}
_BYTE_ORDER_MARKS = {"UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-16": (codecs.BOM_LE, codecs.BOM_BE)}
_NOT_TEXT = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x84\x86-\x9f\ufffd]")
_TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv", ".md")
_REMEDIES = {
    "LFS": "fetch the file itself with `git lfs pull`",
    "Parquet": "if it has a column of ids, pass column=, and if it holds text, use prepare",
    "Arrow": "if it has a column of ids, pass column=",
    "text": "tokenize it with prepare",
    **dict.fromkeys(["archive", "gzip", "zstd", "xz", "bz2", "LZ4"], "unpack it first"),
}

# What Spark, Hadoop, archivers and file managers leave behind: a file, or a folder with all that is in it.
_MARKER = re.compile(
    r"_(SUCCESS|FAILURE|temporary|metadata|common_metadata|spark_metadata|delta_log|(started|committed)_\w+)"
    r"|__MACOSX|Thumbs\.db|desktop\.ini|.*_\$folder\$"
)
_ABOUT = re.compile(
    r"(?i:(readme|licen[cs]e)\.(md|txt|rst)|readme|(md5|sha1|sha256)sums(\.txt)?)|LICEN[CS]E|dataset_infos?\.json"
)

CODE = (
    *(".py", ".pyi", ".pyc", ".ipynb", ".sh", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java", ".kt"),
    *(".scala", ".js", ".jsx", ".ts", ".tsx", ".rb", ".php", ".cs", ".swift", ".lua", ".jl", ".r", ".sql"),
)
"""The endings of source code."""

# The endings of what lies beside data without being more of it: notes, settings, checksums, indexes and models.
_ASIDE = re.compile(
    r"\.(txt|md|rst|html?|log|out|err|ya?ml|toml|cfg|ini|xml|crc|md5|sha\d*|lock|idx|index|metadata"
    r"|pkl|pickle|pt|pth|npz|model|vocab|tiktoken)$|/_[^/]*$"
)


def kind_of(head: bytes) -> str | None:
    """Returns what a file is whose first 1,024 bytes are `head`, in words that follow "is", or None.

    >>> kind_of(b"version https://git-lfs.github.com/spec/v1"), kind_of("hello".encode("utf-16")), kind_of(b"hello")
    ('a Git LFS pointer', 'UTF-16 text', None)
    """
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        # The mark is also the token 65279, but what follows a token is not text for long.
        if head.startswith(marks):
            text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
            return None if _NOT_TEXT.search(text) else f"{encoding} text"
    return None


def check_raw_tokens(file: File, head: bytes, width: int) -> None:
    """Refuses a file that is about to be read as bare tokens of `width` bytes, if it is plainly something else."""
    kind = kind_of(head)
    if width > 1 and file.url.lower().endswith(_TEXT_SUFFIXES) and head and b"\0" not in head:
        kind = kind or "text"
    if kind:
        remedy = next((remedy for word, remedy in _REMEDIES.items() if word in kind), "name the token files")
        raise DataError(f"{file.url} is {kind}, not an array of tokens; {remedy}")


def is_aside(url: str) -> bool:
    """Returns whether a file's name shows that it is not more of the data beside which it lies."""
    return url.lower().endswith(CODE) or bool(_ASIDE.search(url.lower()))


def looks_like(file: File) -> str:
    """Returns what a file seems to be, for comparing it with another. It reads the first KiB."""
    head = file.head()
    kind = kind_of(head)
    if kind:
        return kind
    text = codecs.getincrementaldecoder("utf-8-sig")("replace").decode(head)
    if _NOT_TEXT.search(text):
        return "binary"
    if text.lstrip().startswith("{"):
        several = re.search(r"\}\s*\n\{", text)
        return "JSON Lines" if several or not file.url.lower().endswith(".json") else "JSON"
    return f"text that starts {text.splitlines()[:1]}"  # Tables of one data set have one header.


def clutter_among(names: list[str]) -> set[str]:
    """Returns the READMEs, licences and markers among the paths of a folder's files.

    A file that is alone is never clutter. Nor are READMEs where there is nothing else, or where the data is Markdown.
    """
    if len(names) == 1 and "/" not in names[0]:
        return set()
    unmarked = {name for name in names if not any(map(_MARKER.fullmatch, name.split("/")))}
    data = {name for name in unmarked if not _ABOUT.fullmatch(name.rpartition("/")[2])} or unmarked
    if any(name.lower().endswith(".md") for name in data):
        data |= {name for name in unmarked if name.lower().endswith(".md")}
    return set(names) - data

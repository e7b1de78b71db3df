"""The numbers that a column of text stands for, in a file that declares no types."""

import re
from typing import Any

_NULLS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"])
_FLAGS = {"true": True, "false": False}
_WHOLE = r"[+-]?(0|[1-9]\d*)"  # A leading zero marks a code, such as a postcode, and not a number.
_INTEGER = re.compile(_WHOLE)
_REAL = re.compile(rf"({_WHOLE}(\.\d*)?|[+-]?\.\d+)(e[+-]?\d+)?|[+-]?(inf|infinity|nan)", re.IGNORECASE)
_GROUPED_POINT = re.compile(r"[+-]?\d{1,3}([,' \xa0\u202f]\d{3})+\.\d+")  # 1,234.5
_GROUPED_COMMA = re.compile(r"[+-]?\d{1,3}([.' \xa0\u202f]\d{3})+,\d+")  # 1.234,5
_THOUSANDS = re.compile(r"(?<=\d)[.,' \xa0\u202f](?=\d{3}(\D|$))")


def numbers_in(cells: list[str], decimal_comma: bool = False) -> list[Any]:
    """Returns the numbers or flags that the cells spell, with None for a null. If one is neither, returns the cells.

    `0,5` may be a list, so it is a number only with `decimal_comma`, or beside one such as `1.234,5`.

    >>> numbers_in(["1", " NA"]), numbers_in(["1,234.5", "2,000"]), numbers_in(["1,234", "2"])
    ([1, None], [1234.5, 2000.0], ['1,234', '2'])
    """
    texts = [cell.strip() for cell in cells]
    filled = [text for text in texts if text not in _NULLS]
    if all(map(_INTEGER.fullmatch, filled)):
        if max(map(len, filled), default=0) > 20:
            return cells
        return [None if text in _NULLS else int(text) for text in texts]
    if all(text.lower() in _FLAGS for text in filled):
        return [_FLAGS.get(text.lower()) for text in texts]
    if not all(map(_REAL.fullmatch, filled)):
        mark = _decimal_mark(filled, decimal_comma)
        if mark is None:
            return cells
        texts = [_with_a_point(text, mark) for text in texts]
        if not all(text in _NULLS or _REAL.fullmatch(text) for text in texts):
            return cells
    return [None if text in _NULLS else float(text) for text in texts]


def _decimal_mark(texts: list[str], decimal_comma: bool) -> str | None:
    """Returns what comes before the fractions, if the texts show it beyond doubt."""
    if any(map(_GROUPED_POINT.fullmatch, texts)):
        return "."
    if any(map(_GROUPED_COMMA.fullmatch, texts)) or (decimal_comma and any("," in text for text in texts)):
        return ","
    return None


def _with_a_point(text: str, mark: str) -> str:
    whole, found, fraction = text.partition(mark)
    return _THOUSANDS.sub("", whole) + ("." if found else "") + fraction

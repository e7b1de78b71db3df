"""One case: its damage, and the judgement of what jaxstream makes of it."""

import dis
import random
import re
import traceback
from pathlib import Path

import jaxstream as js

PACKAGE = Path(js.__file__).parent
REFUSED, UNREADABLE = object(), object()


class Finding(Exception):
    pass


def plainly(oracle, *arguments):
    """What an oracle reads. Oracles have no checks to speak of, so any error means that there is no right reading."""
    try:
        return oracle(*arguments)
    except Exception:
        return UNREADABLE


def _why_unclear(error, names):
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code, message = last.tb_frame.f_code, str(error)
    if PACKAGE not in Path(code.co_filename).parents or dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return "no `raise` of ours made it"
    if not isinstance(error, ValueError | TypeError | OSError):
        return "it is not of a kind that callers expect"
    if not any(name in message for name in names):
        return f"it names none of {names}"
    if re.search(r"\wError\(", message):
        return "it is a dump of another error"
    return None


def _shared(texts):
    """Returns how many characters they all begin with."""
    return next((at for at, each in enumerate(zip(*texts, strict=False)) if len(set(each)) > 1), 0)


class Case:
    """Seed 0 damages nothing, and nothing in it may be refused. That tests the files and the oracles."""

    def __init__(self, parser, seed, folder):
        self.seed, self.folder, self.random = seed, folder, random.Random(f"{parser} {seed}")
        self.refused = False

    def damaged(self, data, *ways):
        for _ in range(self.random.choice([1, 1, 1, 2, 3]) if self.seed else 0):
            data = self.random.choice(ways)(self.random, data)
        return data

    def write(self, files):
        for name, data in files.items():
            (self.folder / name).write_bytes(data)

    def attempt(self, call, names):
        """The call's result, or REFUSED if it raised a clear error, which has one of `names` in its message."""
        try:
            return call()
        except Exception as error:
            if why := _why_unclear(error, names) if self.seed else "the file is sound":
                where = "".join(traceback.format_tb(error.__traceback__)[-3:])
                raise Finding(f"{type(error).__name__}, and {why}: {str(error)[:300]!a}\n{where}") from None
            self.refused = True
            return REFUSED

    def expect(self, call, names, *right):
        """The call must raise a clear error, or return one of `right`."""
        result = self.attempt(call, names)
        if result is not REFUSED and result not in right:
            texts = [None if value is UNREADABLE else ascii(value) for value in (result, *right)]
            start = max(_shared(list(filter(None, texts))) - 300, 0)
            shown = ["no result" if text is None else text[start : start + 600] for text in texts]
            raise Finding(f"a wrong result: {shown[0]}\nand not {' or '.join(shown[1:])}")

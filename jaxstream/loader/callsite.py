"""Where in the program a call is made. Hosts run one program, so that tells which of their calls correspond."""

import dis
import inspect
import itertools
import math
import os
import traceback
from dataclasses import dataclass
from types import CodeType

from jaxstream.order.arrays import digest


@dataclass(frozen=True)
class CallSite:
    """A whole stack of calls, so that two uses of one helper function are two sites."""

    key: str
    """A hash of each call's file name, line and columns. It leaves out the folders, which may differ by host."""
    in_loop: bool
    """Whether any of the calls is in a loop, which hosts may go through in different orders."""


def current_site() -> CallSite:
    """Returns the site of the call to this function."""
    _, *calls = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return CallSite(digest(*itertools.starmap(_place, calls)), any(itertools.starmap(_is_in_loop, calls)))


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """Returns the first and last line, and the first and last column, of the instruction at this offset."""
    return next(itertools.islice(code.co_positions(), offset // 2, None))  # An instruction has two bytes.


def _place(code: CodeType, offset: int) -> str:
    return f"{os.path.basename(code.co_filename)} {_position(code, offset)}"


def _is_in_loop(code: CodeType, offset: int) -> bool:
    """Returns whether some jump leads back over the instruction at this offset."""
    for jump in dis.get_instructions(code):
        if jump.opcode in dis.hasjrel and jump.argval <= offset < jump.offset:
            from_line = _position(code, jump.offset)[0] or math.inf
            to_line = _position(code, jump.argval)[0] or 0
            if to_line <= from_line:  # Python moves exception handlers to the end. They jump back, but to a later line.
                return True
    return False

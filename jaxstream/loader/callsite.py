"""Where in the program a call is made. Hosts run one program, so that tells which of their calls correspond."""

import dis
import inspect
import itertools
import os
import sys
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


def _place(code: CodeType, offset: int) -> str:
    position = next(itertools.islice(code.co_positions(), offset // 2, None))  # An instruction has two bytes.
    return f"{os.path.basename(code.co_filename)} {position}"


def _is_in_loop(code: CodeType, offset: int) -> bool:
    """Returns whether some jump leads back over the instruction at this offset."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and instruction.offset > offset and sys.version_info >= (3, 12):
            break  # The rest are exception handlers, which were moved to the end, and jump back to where they stood.
        if instruction.opcode in dis.hasjrel and instruction.argval <= offset < instruction.offset:
            return True
    return False

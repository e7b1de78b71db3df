"""Runs cases under limits on memory and time. A line of input is `MODULE PARSER FIRST_SEED STOP SECONDS`.

It prints a line of JSON as a case starts and another as it ends, so whoever reads them knows which case killed it.
"""

import faulthandler
import importlib
import json
import logging
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.fuzz.case import Case, Finding

MEMORY = 256 << 20  # Beyond the addresses that are in use as the case starts.
WALL_SECONDS = 120  # For a case that waits for ever. A busy machine must not reach it.


def outcome(parser, seed):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXSTREAM_CACHE"] = f"{folder}/.cache"
        try:
            parser(case := Case(parser.__name__, seed, Path(folder)))
        except Finding as finding:
            return str(finding)
        except Exception:
            return traceback.format_exc(-4)
        return "refused" if case.refused else "read"


def run(parser, seeds, seconds):
    """Seed 0 goes first, with no limits, since it imports libraries and compiles the kernel."""
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for seed in [0, *seeds]:
        print(json.dumps([seed, None]), flush=True)
        if seed:
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, most))
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.alarm(WALL_SECONDS)
        result = outcome(parser, seed)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        print(json.dumps([seed, result]), flush=True)
    print("null", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, chain=True)  # It prints the stack, and then the signal ends the process.
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)  # As NumPy reports an overflow.
    for request in sys.stdin:
        module, name, first, stop, seconds = request.split()
        run(getattr(importlib.import_module(module), name), range(int(first), int(stop)), float(seconds))

"""Runs cases under limits on memory and time. Each line of input is `PARSER FIRST_SEED STOP`.

It prints a line of JSON as a case starts and another as it ends, so whoever reads them knows which case killed it.
"""

import faulthandler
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

from tests.fuzz import records, saved, texts, tokens, unsound
from tests.fuzz.case import Case, Finding

PARSERS = {parser.__name__: parser for module in (tokens, records, saved, texts) for parser in module.PARSERS}
MEMORY = 256 << 20
PROCESSOR_SECONDS = float(os.environ.get("JAXSTREAM_FUZZ_SECONDS", 5))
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


def run(parser, seeds):
    """Seed 0 goes first, with no limits, since it imports libraries and compiles the kernel."""
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for seed in [0, *seeds]:
        print(json.dumps([seed, None]), flush=True)
        if seed:
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, most))
            signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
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
        name, first, stop = request.split()
        run(PARSERS.get(name) or getattr(unsound, name), range(int(first), int(stop)))

"""Damaged files must give a right result or a clear error, within limits on memory and time.

JAXSTREAM_FUZZ is the number of cases for each parser, and JAXSTREAM_FUZZ_SEED is the seed of the first.
"""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from tests.fuzz import caches, records, saved, streams, tables, texts, tokenizing, tokens, unsound
from tests.support import start_python

CASES, FIRST = int(os.environ.get("JAXSTREAM_FUZZ", 16)), int(os.environ.get("JAXSTREAM_FUZZ_SEED", 1))
MODULES = tokens, records, tables, streams, saved, caches, texts, tokenizing
PARSERS = [parser for module in MODULES for parser in module.PARSERS]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a limit on memory")


class Child:
    """One process serves case after case, since it takes far longer to start than a case does."""

    def __init__(self, folder):
        # Each of malloc's arenas would take 64 MiB of the addresses that the limit allows.
        self._settings = {"MALLOC_ARENA_MAX": "1", "TMPDIR": str(folder)}
        self._errors, self._process = folder / "errors", None

    def outcomes(self, parser, first, stop, seconds=5):
        """For each seed: "read", "refused", or what went wrong. Each case has `seconds` of processor time."""
        if self._process is None:
            with self._errors.open("w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stderr": errors}
                self._process = start_python("-m", "tests.fuzz.child", env=self._settings, **pipes)
        print(parser.__module__, parser.__name__, first, stop, seconds, file=self._process.stdin, flush=True)
        outcomes, seed = {}, 0
        for line in self._process.stdout:
            if line == "null\n":
                return outcomes
            seed, outcomes[seed] = json.loads(line)
        code = self.close()
        ending = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        outcomes[seed] = f"the process died of {ending}\n{self._errors.read_text()[-3000:]}"
        return self.outcomes(parser, seed + 1, stop, seconds) | outcomes if 0 < seed < stop - 1 else outcomes

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()
            return process.returncode


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    yield (child := Child(tmp_path_factory.mktemp("fuzz")))
    child.close()


def findings(parser, outcomes):
    command = f"pytest 'tests/fuzz/test_fuzz.py::test_damage[{parser.__name__}]'"
    return [
        f"JAXSTREAM_FUZZ=1 JAXSTREAM_FUZZ_SEED={seed} {command}\n{outcome}"
        for seed, outcome in sorted(outcomes.items())
        if outcome not in ("read", "refused")
    ]


@pytest.mark.timeout(600 + CASES)
@pytest.mark.parametrize("parser", PARSERS)
def test_damage(child, parser):
    outcomes = child.outcomes(parser, FIRST, FIRST + CASES)
    if found := findings(parser, outcomes):
        pytest.fail(f"{len(found)} of {CASES} cases went wrong:\n\n" + "\n\n".join(found[:10]), pytrace=False)
    assert outcomes.pop(0) == "read" and len(outcomes) == CASES
    print(f"\n{parser.__name__}: {dict(Counter(outcomes.values()))}")


@pytest.mark.parametrize(
    ("parser", "message"),
    [
        (unsound.wrong_result, "a wrong result: 'wrong'"),
        (unsound.foreign_error, "JSONDecodeError, and no `raise` of ours"),
        (unsound.accidental_error, "TypeError, and no `raise` of ours"),
        (unsound.nameless_error, "it names none of"),
        (unsound.huge_allocation, "MemoryError"),
        (unsound.segfault, "died of SIGSEGV"),
        (unsound.hang, "died of SIGPROF"),
    ],
)
def test_the_harness_names_the_seed_of_each_kind_of_fault(child, parser, message):
    (found,) = findings(parser, child.outcomes(parser, 1, 3, seconds=0.3))
    assert "JAXSTREAM_FUZZ_SEED=2 " in found and message in found

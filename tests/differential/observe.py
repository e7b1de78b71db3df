"""Everything that a user can see of the random definitions, from whichever jaxstream is imported.

python observe.py FIRST STOP OUTPUT [OTHER] writes it as JSON. With OTHER, the output of another release, it also
restores that release's states.
"""

import contextlib
import hashlib
import json
import logging
import os
import pickle
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import jax
import numpy as np

import jaxstream as js
from tests.differential.definitions import Draws

STEPS = 14
VALUES = "run", "alone", "shares"
"""What a correction may change. It changes no state, shape or order."""


def _values(batch, decoded):
    """The first release ran users' code on masked records too. What that gave is no part of the promise."""
    kept = batch["mask"] if decoded else slice(None)
    return {name: [str(array.dtype), array.shape, array[kept].tolist()] for name, array in batch.items()}


def _explained(batches, step):
    def described(span):
        tokens = None if span.start is None else span.tokens().tolist()
        return [span.document, span.start, span.stop, span.masked, [Path(f).name for f in span.files], tokens]

    return [[row.row, row.source, row.epoch, list(map(described, row.spans))] for row in batches.explain(step)]


def _loader(batches, step=0):
    return js.Loader(batches, jax.sharding.make_single_device_sharding(jax.devices()[0]), start_step=step)


def _defined(seed, folder):
    """The draws and their batches. Each rule that refuses them is lifted, as the changelog says to do.

    `leak` always is, which also keeps a part of a split in one order, as the releases had it.
    """
    lifted = ["leak"]
    while True:
        draws = Draws(seed, folder)
        try:
            with js.allow(*lifted) if hasattr(js, "allow") else contextlib.nullcontext():
                return draws, draws.batches()
        except ValueError as error:
            if not hasattr(error, "rule"):
                return draws, None
            assert error.rule not in lifted
            lifted.append(error.rule)
            for corpus in folder.glob("corpus*"):
                shutil.rmtree(corpus)


def observe(seed, folder, states=()):
    """What can be seen of one definition, and the corrections that it may show."""
    draws, batches = _defined(seed, folder)
    return {"refused": True} if batches is None else _seen(seed, folder, draws, batches, states), draws.corrections


def _seen(seed, folder, draws, batches, states):
    run = [_values(batch, draws.decoded) for batch in islice(batches, STEPS)]
    steps = [*range(len(run)), *[10**9 + seed] * (batches.num_steps is None)]
    some = [draws.pick(*steps) for _ in range(3) if steps]
    explained = [_explained(batches, step) for step in some]
    rows = [draws.pick(*rows) for rows in explained if rows]
    found = [batches.find(row[3][0][0], range(1, 40), source=row[1]) for row in rows if row[3]]
    for state in states:
        loader = _loader(batches)
        loader.set_state(state)
        assert loader.step == state["step"]
    copy = pickle.loads(pickle.dumps(batches))
    return {
        "steps": batches.num_steps,
        "repr": repr(batches).replace(str(folder), ""),
        "specs": [{name: [spec.shape, str(spec.dtype)] for name, spec in specs.items()} for specs in batches.specs],
        "run": run,
        "alone": [_values(copy[step], draws.decoded) for step in steps[-2:]],
        "shares": [_values(batches.read(step, slice(None, None, -2)), draws.decoded) for step in some],
        "explain": explained,
        "find": [[list(places), places.scanned] for places in found],
        "fingerprints": [corpus.fingerprint for corpus in draws.corpora],
        "states": [_loader(batches, step).get_state() for step in (0, len(run) // 2, min(batches.num_steps or 0, 60))]
        + [_loader(batches, 45).get_state() for _ in steps[len(run) :]],
    }


def digests(seen):
    def hashed(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, default=np.generic.item).encode()).hexdigest()[:8]

    return {name: hashed(value) for name, value in seen.items()}


def main():
    first, stop, output, *other = sys.argv[1:]
    theirs, results = json.loads(Path(other[0]).read_text())["seeds"] if other else {}, {}
    logging.getLogger("jaxstream").setLevel(logging.ERROR)
    for seed in range(int(first), int(stop)):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JAXSTREAM_CACHE"] = f"{folder}/cache"
            try:
                seen, corrections = observe(seed, Path(folder), theirs[str(seed)]["states"] if other else ())
            except Exception as error:
                error.add_note(f"the seed was {seed}")
                raise
        results[seed] = {"digests": digests(seen), "states": seen.get("states", []), "corrections": sorted(corrections)}
    Path(output).write_text(json.dumps({"package": js.__file__, "seeds": results}))


if __name__ == "__main__":
    main()

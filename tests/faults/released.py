"""Run with a release on the path: `python released.py DATA COMMIT` prints, as JSON, the states that its loaders save.

Each kind has a list of [state, checksums of the batch that the loader gave next].
"""

import json
import sys

import jax

import jaxstream as js
from tests.faults.job import checksum
from tests.faults.kinds import FIRST, KINDS, Data

STEPS = 0, 3, 11, 45


def run(kind):
    batches, device = kind.define(Data(sys.argv[1])), jax.sharding.make_single_device_sharding(jax.devices()[0])
    for step in STEPS:
        with js.Loader(batches, device, start_step=step, prefetch=0) as loader:
            yield loader.get_state(), {name: checksum(array) for name, array in next(loader).items()}


if __name__ == "__main__":
    saved = {name: list(run(kind)) for name, kind in KINDS.items() if kind.since in (FIRST, sys.argv[2])}
    print(json.dumps({"package": js.__file__, "saved": saved}))

"""Changes a mixture's weights at a restart, and adds a source, without repeating or skipping a row.

    python examples/change_mixture.py

The rows here are just numbers, so that they are easy to check. Windows or packed rows mix in the same way.
"""

import argparse
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import jaxstream as js

SIZES = {"web": 50_000, "code": 3_000, "maths": 2_000}
FIRST_WEIGHTS = {"web": 0.8, "code": 0.2}
LATER_WEIGHTS = {"web": 0.3, "code": 0.5, "maths": 0.2}

Drawn = dict[str, list[int]]


def open_sources(*names: str) -> dict[str, js.Rows]:
    return {name: js.records({"id": np.arange(SIZES[name])}).shuffle(seed=0).repeat() for name in names}


def run(loader: js.Loader, names: list[str], steps: int) -> Drawn:
    """Stands in for training. Prints each source's share, and returns the ids that it gave, in order."""
    first = loader.step
    batches = list(islice(loader, steps))
    ids, source_ids = (np.concatenate([batch[field] for batch in batches]) for field in ("id", "source_id"))
    drawn = {name: ids[source_ids == number].tolist() for number, name in enumerate(names)}
    shares = ", ".join(f"{name} {len(rows) / len(ids):.1%}" for name, rows in drawn.items())
    print(f"steps {first} to {loader.step - 1}: {shares}")
    return drawn


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/change_mixture"), help="for the saved state")
    parser.add_argument("--steps", type=int, default=100, help="before the restart, and again after it")
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    args.workdir.mkdir(parents=True, exist_ok=True)
    checkpoint = args.workdir / "loader.json"

    sources = open_sources("web", "code")
    with js.Loader(js.mix(sources, FIRST_WEIGHTS).batch(args.batch_size)) as loader:
        before = run(loader, list(sources), args.steps)
        checkpoint.write_text(json.dumps(loader.get_state()))
        print(f"saved step {loader.step} in {checkpoint} ({checkpoint.stat().st_size} bytes)")

    # The restart. The first weights stay in the definition, because they say how far each source has got.
    saved = json.loads(checkpoint.read_text())
    sources = open_sources("web", "code", "maths")
    mixture = js.mix(sources, FIRST_WEIGHTS, schedule={saved["step"]: LATER_WEIGHTS}, batch_size=args.batch_size)
    with js.Loader(mixture.batch(args.batch_size)) as loader:
        loader.set_state(saved)
        after = run(loader, list(sources), args.steps)

    for name, source in sources.items():
        drawn = before.get(name, []) + after[name]
        if drawn != [row["id"] for row in islice(source, len(drawn))]:
            sys.exit(f"{name} repeated or skipped a row")
        print(f"{name}: {len(drawn):,} rows in its own order, none repeated or skipped")

    # The tempting mistake is to edit the weights in place, which would move every source to another row.
    with js.Loader(js.mix(sources, LATER_WEIGHTS).batch(args.batch_size)) as loader:
        try:
            loader.set_state(saved)
        except ValueError as error:
            print(f"changing the past is refused: {error}")
        else:
            sys.exit("changing the past was accepted")


if __name__ == "__main__":
    main()

"""Four devices over 1, 2 and 4 real processes. Each count restores a state that another count saved."""

import json

import numpy as np

from tests.cluster import launched
from tests.loader.host import Source, define, main
from tests.support import finish, state_after


def run(hosts, state):
    with launched(main, hosts, 4 // hosts, state) as processes:
        return [json.loads(finish(process).partition("REPORT")[2].splitlines()[0]) for process in processes]


def check_layout(name, report, expected):
    assert len(report["steps"]) == len(expected), name
    held = []
    for step, (pieces, batch) in enumerate(zip(report["steps"], expected, strict=True), 4 - len(expected)):
        lead = {"microbatches": (2, 4), "a schedule of microbatches": (1, 8) if step < 3 else (2, 4)}.get(name, (8,))
        whole = {field: a.reshape(*lead, *a.shape[1:]) for field, a in batch.items()}
        rows = set()
        for field, shards in pieces.items():
            for bounds, values in shards:
                index = tuple(slice(*bound) for bound in bounds)
                assert values == whole[field][index].tolist(), name
                lead = index[: whole["id"].ndim]
                rows.update(whole["id"][lead][whole["mask"][lead]].tolist())
        held += rows
    assert sorted(report["read"]) == sorted(held), name


def test_layouts_restores_and_agreement():
    batches = define(Source())
    state = state_after(batches, 1)
    for hosts in (2, 4, 1):
        reports = run(hosts, state)
        for host, report in enumerate(reports):
            for name, layout in report["layouts"].items():
                check_layout(name, layout, list(batches)[state["step"] :])
            assert report["sums"] == [batches[step]["tokens"].sum() for step in range(2)]
            assert report["state"] == state_after(batches, 2) and report["agreeing"] is None
            assert report["first index"] == host and len(report["ten"]) == 3
            if hosts > 1:
                for case, word in (("odd seed", "seed"), ("odd step", "step"), ("odd data", "data fingerprint")):
                    assert f"host {hosts - 1} differs from host 0" in report[case] and word in report[case]
                assert "shard them again" in report["sharded twice"]
        assert sorted(np.concatenate([ids for r in reports for step in r["ten"] for ids in step])) == list(range(10))
        assert hosts == 1 or reports[-1]["layouts"]["hosts outside the mesh"]["read"] == []
        assert sum(len(report["layouts"]["default"]["read"]) for report in reports) == 30 - 8 * state["step"]
        state = reports[-1]["state"]

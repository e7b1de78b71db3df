"""The fingerprints of corpora are in users' saved states. Those in the golden file are from release 0.2.0."""

import json

import numpy as np

import jaxstream as js
from tests.support import ROOT, documents


def fingerprints(folder):
    ids = np.array([1, 5, 6, 2, 1, 7, 2, 1, 8, 9, 2, 1], "<u2")
    ids.tofile(folder / "bare.bin")
    ids.astype("<i4").tofile(folder / "wide.bin")
    np.save(folder / "rows.npy", ids.reshape(4, 3))
    ours = js.write_tokens(folder / "ours", documents(20, 9, eos=2), eos_id=2, shard_tokens=40)
    ended = js.open_tokens(folder / "bare.bin", dtype="uint16", eos_id=2)
    both = js.concat([ours, ended])
    corpora = {
        "ours": ours,
        "one document": js.open_tokens(folder / "bare.bin", dtype="uint16"),
        "ended": ended,
        "started": js.open_tokens(folder / "wide.bin", dtype="int32", bos_id=1),
        "rows": js.open_tokens(folder / "rows.npy"),
        "slice": ours.split([1, 3])[1],
        "slice of a slice": ours.split([1, 3])[1].split([1, 1])[1],
        "selection": ours.split([1, 3])[1].select([3, 3, 0]),
        "slice of a selection": ours.select(range(19, 0, -2)).split([1, 1])[1],
        "random part": ours.split([3, 1], seed=7)[1],
        "random part with copies": js.concat([ours, ours.select([4, 2])]).split([1, 1], seed=7)[0],
        "joined": both,
        "slice of joined": both.split([1, 1])[1],
        "joined views": js.concat([ended.select([2]), both]),
    }
    return {name: corpus.fingerprint for name, corpus in corpora.items()}


def test_each_kind_of_corpus_and_view_has_its_stored_fingerprint(tmp_path):
    assert fingerprints(tmp_path) == json.loads((ROOT / "tests/golden/corpus-fingerprints.json").read_text())

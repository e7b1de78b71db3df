"""The names of samplers and of their arguments are in saved states, in JSON, and in Grain's checkpoints."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from tests.support import ROOT, numbers, state_after


class WithEpochs:
    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        return iter([3, 1])


def stored_names(folder):
    samplers = [
        js.SequentialSampler(9, start_index=1),
        js.RandomSampler(js.SubsetSampler(9, indices=[1, 2])),
        js.SubsetRandomSampler(9, indices=[1, 2]),
        js.WeightedRandomSampler(9, weights=[1, 2]),
        js.PKSampler(9, labels=[0, 1, 2] * 3, num_per_class=2),
        js.DistributedSampler(9, num_shards=2, shard_id=1),
        js.Sampler.wrap(WithEpochs(), 9),
    ]
    pq.write_table(pa.table({"x": range(9)}), folder / "a.parquet", row_group_size=4)
    in_blocks = [
        numbers(9),
        js.packed(js.write_tokens(folder / "corpus", [range(9)] * 20), 8, block=4),
        js.records(folder / "a.parquet"),
    ]
    rows = [numbers(9).sample(sampler) for sampler in samplers]
    rows += [each.shuffle_blocks(1, streams=2) for each in in_blocks]
    return {
        "in states": [state_after(each.batch(1), 1)["definition"]["of"]["sampler"] for each in rows],
        "in JSON": [sampler.to_json() for sampler in samplers[:-1]],
        "in Grain's checkpoints": [repr(sampler.to_grain(epochs=2, seed=3)) for sampler in samplers],
    }


def test_samplers_keep_their_stored_names(tmp_path):
    assert stored_names(tmp_path) == json.loads((ROOT / "tests/golden/sampler-names.json").read_text())

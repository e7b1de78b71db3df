"""Records of every structure, and a `mask` of one's own."""

from collections import namedtuple
from dataclasses import dataclass

import flax.struct
import jax
import numpy as np
import pytest

import jaxstream as js
from tests.support import numbers, plain, restored, state_after

Pair = namedtuple("Pair", "image label")


@dataclass
class Plain:
    data: object
    extra: object = None


@flax.struct.dataclass
class Struct:
    x: object
    inner: object = None
    note: str = flax.struct.field(pytree_node=False, default="static")


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


STRUCTURES = {
    # These are as in the first release.
    "tuple": (lambda v, i: (v, i), {"0": "v", "1": "i"}),
    "named tuple": (Pair, {"image": "v", "label": "i"}),
    "nested dict": (lambda v, i: {"a": {"b": v}, 1: i}, {"a/b": "v", "1": "i"}),
    "a tuple that is one array": (lambda v, i: {"size": (i, i), "at": Pair(i, i)}, {"size": "v", "at": "v"}),
    "a list that is one array": (lambda v, i: [i, i], {"data": "v"}),
    # And these were refused, or stayed on the host as objects.
    "nested tuple": (lambda v, i: ((v, i), i), {"0/0": "v", "0/1": "i", "1": "i"}),
    "nested named tuple": (lambda v, i: {"p": Pair(v, i)}, {"p/image": "v", "p/label": "i"}),
    "tuple of dicts": (lambda v, i: {"views": ({"x": v}, {"x": i})}, {"views/0/x": "v", "views/1/x": "i"}),
    "list": (lambda v, i: [v, i], {"0": "v", "1": "i"}),
    "dataclass": (lambda v, i: Plain(v), {"data": "v"}),
    "nested dataclass": (lambda v, i: (Plain(v, {"n": i}),), {"0/data": "v", "0/extra/n": "i"}),
    "flax.struct": (lambda v, i: Struct(i, Struct((v, i))), {"x": "i", "inner/x/0": "v", "inner/x/1": "i"}),
    "registered": (Registered, {"0": "v", "1": "i"}),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_any_pytree_is_a_record(name):
    make, fields = STRUCTURES[name]
    values = {"v": [[i, i] for i in range(4)], "i": list(range(4))}
    expected = {field: values[kind] for field, kind in fields.items()} | {"mask": [True] * 4}
    listed = js.records([make(np.full(2, i), i) for i in range(4)])
    for rows in (listed, js.records(range(4)).map(lambda i: make(np.full(2, i), i))):
        with js.Loader(rows.batch(4)) as loader:
            assert plain(next(loader)) == expected
        assert plain(js.mix({"a": rows}, {"a": 1}).map(dict).batch(4)[0]) == expected | {"source_id": [0] * 4}
    assert type(listed.map(lambda record: record)[0]) is type(make(0, 0))


def test_the_first_record_sets_the_structure():
    odd = [{"p": (np.zeros(2), 1)}, {"p": (np.zeros(2), np.zeros(2))}]
    with pytest.raises(ValueError, match=r"'p/1' of record 1 is float64\[2\]"):
        js.records(odd).batch(2)[0]
    with pytest.raises(ValueError, match=r"record 1 has the fields \['data', 'extra'\]"):
        js.records([Plain(1), Plain(1, 2)]).batch(2)[0]


def test_objects_in_a_column_stay_objects():
    rows = js.records({"thing": [Plain(1), Plain(2)], "size": ((1, 2), (3, 4))})
    for each in (
        rows,
        js.mix({"a": rows}, {"a": 1}).map(lambda row: {"thing": row["thing"].data, "size": row["size"]}),
    ):
        assert each.batch(2)[0]["size"].tolist() == [[1, 2], [3, 4]] and each.batch(2)[0]["thing"].shape == (2,)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_field_of_ones_own_may_be_called_mask(mapped):
    rows = js.records({"mask": np.arange(1, 7, dtype=np.uint8).reshape(3, 2)})
    with pytest.raises(ValueError, match=r"field 'mask'.*mask_field='real'"):
        rows.batch(4)
    batches = (rows.map(dict) if mapped else rows).batch(4, mask_field="real")
    with js.Loader(batches) as loader:
        assert plain(next(loader)) == {"mask": [[1, 2], [3, 4], [5, 6], [0, 0]], "real": [True, True, True, False]}
    assert repr(batches).endswith(".batch(4, mask_field='real')")
    doubled = batches.map(lambda batch: {"mask": 2 * batch["mask"]})
    assert plain(doubled[0]) == {"mask": [[2, 4], [6, 8], [10, 12], [0, 0]], "real": [True, True, True, False]}
    for each in (batches, doubled):
        masked = each.mask_documents([1], from_step=0)[0]
        assert masked["real"].tolist() == [True, False, True, False] and masked["mask"][2].all()
    with pytest.raises(ValueError, match="keep one of them too"):
        batches.select("mask").mask_documents([1], from_step=0)


def test_the_mark_takes_any_free_name_and_is_no_part_of_the_state():
    fragile = numbers(3).map(lambda row: 1 // int(row["x"] != 1), on_error="mask")
    assert plain(fragile.batch(4, mask_field="ok")[0]) == {"data": [1, 0, 1, 0], "ok": [True, False, True, False]}
    assert restored(numbers(9).batch(4, mask_field="ok"), state_after(numbers(9).batch(4), 2)).step == 2
    with pytest.raises(ValueError, match="field 'x'"):
        numbers(3).batch(4, mask_field="x")
    with pytest.raises(TypeError, match="mask_field"):
        numbers(3).batch(4, mask_field=None)

"""The campaign must keep up with the contract tests."""

from jaxstream.definitions.definition import node_of
from jaxstream.pipeline.node import leaves, walk
from tests import kinds as contract
from tests.faults.data import write_data
from tests.faults.kinds import KINDS, Data


def classes_in(batches):
    top = node_of(batches)
    sources = [source for leaf in leaves(top) for source in leaf.traits.sources]
    return {type(part).__name__ for part in (*walk(top), *sources)}


def test_the_campaign_has_every_class_of_node_and_source(tmp_path, tmp_path_factory):
    write_data(tmp_path)
    killed = set().union(*(classes_in(kind.define(Data(str(tmp_path)))) for kind in KINDS.values()))
    missing = {
        name: classes_in(build(tmp_path_factory.mktemp(name))) - killed for name, build in contract.KINDS.items()
    }
    assert not {name: classes for name, classes in missing.items() if classes}, "add them to tests/faults/kinds/"

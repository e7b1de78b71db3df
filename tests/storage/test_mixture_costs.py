"""What one host of many fetches and decodes, when it reads a mixture by streams or many blocks at once."""

import gc
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.definitions.definition import node_of
from jaxstream.pipeline.reader import Reader
from jaxstream.sources.tables.groups import GroupBlocks
from jaxstream.storage import hostmemory
from tests.support import assert_same, documents

WIDTH = 64
BLOCK = 64
WEIGHTS = {"a": 5, "b": 3, "c": 2}


def write(folder, blocks, seed=0, **options):
    docs = documents(blocks * BLOCK * WIDTH // 100, 200, seed, eos=1)
    js.write_tokens(folder, docs, eos_id=1, **options)


def packed(place):
    return js.packed(js.open_tokens(place), WIDTH, block=BLOCK)


def one_host(batches, rows, steps):
    """Returns the first steps' rows as a host's loader reads them. Nothing is fetched for later ones."""
    node = node_of(batches)
    with mock.patch.object(type(node), "end", steps):
        reader = Reader(node, lambda size: np.arange(rows, 2 * rows), ahead=True)
        return [reader.read(step)[1] for step in range(steps)]


def mixture(rows_of, streams):
    sources = {name: rows_of(name).shuffle_blocks(0, streams=streams).repeat() for name in WEIGHTS}
    return js.mix(sources, weights=WEIGHTS, streams=streams).batch(streams)


def test_a_mixture_of_packed_blocks_takes_about_a_request_a_block(tmp_path, web, caplog):
    for seed, name in enumerate(WEIGHTS):
        write(tmp_path / name, 260, seed)
    batches = mixture(lambda name: packed(f"{web.url}/{name}"), 16)
    requests = web.requests
    sent = web.sent
    read = one_host(batches, 2, 20 * BLOCK)
    assert web.requests - requests <= 2 * 20 + 3 * 2
    assert web.sent - sent <= 1.3 * 2 * 20 * BLOCK * WIDTH * 4
    local = mixture(lambda name: packed(tmp_path / name), 16)
    for step in range(0, len(read), 97):
        assert_same(read[step], local.read(step, slice(2, 4)))
    assert not caplog.messages


def test_a_mixture_of_parquet_files_decodes_each_group_once(tmp_path, web, monkeypatch, caplog):
    for name in WEIGHTS:
        pq.write_table(pa.table({"x": np.arange(32 * 8 * 20)}), tmp_path / f"{name}.parquet", row_group_size=20)
    decoded = []
    load = GroupBlocks.load
    monkeypatch.setattr(GroupBlocks, "load", lambda self, number: decoded.append((self, number)) or load(self, number))
    one_host(mixture(lambda name: js.records(f"{web.url}/{name}.parquet"), 32), 4, 200)
    assert len(set(decoded)) == len(decoded) <= 4 * 200 // 20 + 3 * 4
    assert not caplog.messages


@pytest.mark.parametrize("rows", [8, 18, 64])
def test_more_rows_a_host_than_the_budget_has_blocks_is_no_cliff(tmp_path, web, monkeypatch, rows):
    monkeypatch.setattr(hostmemory, "for_blocks", lambda: 16 * 22_000)
    write(tmp_path / "a", 270)
    batches = packed(f"{web.url}/a").shuffle_blocks(0, streams=2 * rows).repeat().batch(2 * rows)
    requests = web.requests
    read = one_host(batches, rows, 2 * BLOCK)
    # Each block is needed by two plans, and only those for which there is no room are fetched for both.
    assert web.requests - requests <= 2 * rows + 2 * max(rows - 12, 0) + 1
    local = packed(tmp_path / "a").shuffle_blocks(0, streams=2 * rows).batch(2 * rows)
    assert_same(read[70], local.read(70, slice(rows, 2 * rows)))


@pytest.mark.parametrize("fits", [True, False])
def test_a_shuffle_of_packed_rows_is_reported_if_it_fetches_a_block_for_each(tmp_path, web, monkeypatch, caplog, fits):
    gc.collect()
    monkeypatch.setattr(hostmemory, "for_blocks", lambda: 10**7 if fits else 10**6)
    write(tmp_path / "a", 100)
    batches = packed(f"{web.url}/a").shuffle(0).batch(64)
    for step in range(2):
        assert_same(batches[step], packed(tmp_path / "a").shuffle(0).batch(64)[step])
    assert ["use shuffle_blocks" in message for message in caplog.messages] == [True] * (not fits)

"""The examples' attention function and `segment_offsets`, against attention that is written out."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxstream as js
from examples.attention import attention, dense, splash
from tests.support import corpus_in, documents


def for_one_row(q, k, v, visible):
    """Attention for one row, whose arrays are [time, heads, size]."""
    scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -1e30)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", shares / shares.sum(axis=-1, keepdims=True), v)


def by_ids(q, k, v, query_ids, key_ids, causal):
    visible = query_ids[:, :, None] == key_ids[:, None, :]
    return np.stack([for_one_row(*row) for row in zip(q, k, v, np.tril(visible) if causal else visible, strict=True)])


def heads(*all_ids):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((*ids.shape, 2, 32), np.float32) for ids in all_ids]


def on_mesh(arrays):
    return jax.device_put(arrays, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data")))


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    """The segment ids of three packed rows, each of three tiles, and of a filler row."""
    corpus = corpus_in(tmp_path_factory.mktemp("rows"), documents(11, 200, shortest=2))
    ids = js.packed(corpus, 384, max_segments=4).batch(4)[0]["segment_ids"]
    assert ids.max() > 2 and not ids[3].any()
    return ids


def test_the_function_keeps_documents_apart(ids):
    arrays = heads(ids, ids, ids)
    found = jax.jit(partial(attention, causal=True))(*on_mesh([*arrays, ids, ids]))
    np.testing.assert_allclose(found, by_ids(*arrays, ids, ids, True), atol=1e-5)


def test_splash_has_the_values_and_gradients_of_dense_attention_on_a_mesh(ids):
    *arrays, direction = heads(ids, ids, ids, ids)

    @partial(jax.jit, static_argnums=0)
    def with_gradients(function, q, k, v, ids):
        out, backward = jax.vjp(lambda *qkv: function(*qkv, ids, ids, causal=True), q, k, v)
        return out, *backward(direction)

    found = with_gradients(partial(splash, interpret=True), *on_mesh([*arrays, ids]))
    assert found[0].sharding.shard_shape(found[0].shape)[0] == 1
    np.testing.assert_allclose(found[0], by_ids(*arrays, ids, ids, True), atol=1e-5)
    for ours, expected in zip(found, with_gradients(dense, *arrays, ids), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_splash_attends_from_one_side_of_packed_pairs_to_the_other(tmp_path):
    source, target = (corpus_in(tmp_path, documents(9, 60, seed, eos=2), eos_id=2, bos_id=1) for seed in (0, 1))
    batch = js.packed(source, 256, target=target, target_len=128).batch(2)[0]
    query_ids = batch["segment_ids"]
    key_ids = batch["encoder_segment_ids"]
    arrays = heads(query_ids, key_ids, key_ids)
    found = np.asarray(splash(*arrays, query_ids, key_ids, causal=False, interpret=True))
    real = query_ids > 0
    np.testing.assert_allclose(found[real], by_ids(*arrays, query_ids, key_ids, False)[real], atol=1e-5)
    assert np.isfinite(found).all()


def test_splash_and_its_gradient_can_be_lowered_for_a_tpu(ids):
    def total(q, k, v, ids):
        return splash(q, k, v, ids, ids, causal=True).sum()

    traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(*on_mesh([*heads(ids, ids, ids), ids]))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3


@pytest.mark.parametrize(
    "make",
    [
        partial(js.windows, max_segments=3),
        partial(js.packed, max_segments=3),
        partial(js.packed, max_segments=3, block=2),
        partial(js.padded, side="left"),
    ],
)
def test_attention_within_the_offsets_is_dense_attention_by_ids(tmp_path, make):
    rows = make(corpus_in(tmp_path, documents(30, 12)), 24)
    ids = rows.batch(len(rows) + 1)[0]["segment_ids"]
    q, k, v = heads(ids, ids, ids)
    found = np.zeros_like(q)
    lengths, offsets = jax.device_get(jax.jit(js.segment_offsets, static_argnums=1)(ids, 3))
    for row, segment in np.argwhere(lengths >= 0):
        own = row, slice(*offsets[row, segment : segment + 2])
        found[own] = for_one_row(q[own], k[own], v[own], np.tri(lengths[row, segment], dtype=bool))
    np.testing.assert_allclose(found, by_ids(q, k, v, ids, ids, True) * (ids > 0)[..., None, None], atol=1e-5)

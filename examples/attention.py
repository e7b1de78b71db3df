"""Attention for packed rows, in which a token sees only its own document. Copy this file into your model."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash_kernel

TILE = 128  # A TPU kernel's blocks are multiples of this.


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, query_ids: jax.Array, key_ids: jax.Array, *, causal: bool
) -> jax.Array:
    """Attends from each query to the keys that have its segment id, with the best kernel that these arrays allow.

    `q`, `k` and `v` are [batch, time, heads, size], and the ids are [batch, time]. For self-attention, give
    `segment_ids` twice.
    """
    device = jax.devices()[0]
    tiled = not (q.shape[1] % TILE or k.shape[1] % TILE)
    if device.platform == "tpu" and tiled:
        return splash(q, k, v, query_ids, key_ids, causal=causal)
    # cuDNN's flash attention needs 16-bit floats, an Ampere GPU or a later one, and heads of these sizes.
    has_cudnn = "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8
    fits_cudnn = tiled and q.dtype.itemsize == 2 and q.shape[-1] in range(8, 129, 8)
    return dense(q, k, v, query_ids, key_ids, causal=causal, cudnn=has_cudnn and fits_cudnn)


def dense(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    query_ids: jax.Array,
    key_ids: jax.Array,
    *,
    causal: bool,
    cudnn: bool = False,
) -> jax.Array:
    """Dense attention: [time, time] booleans say which tokens may attend. XLA stores the scores too, but not cuDNN."""
    visible = query_ids[:, None, :, None] == key_ids[:, None, None, :]
    implementation = "cudnn" if cudnn else "xla"
    return jax.nn.dot_product_attention(q, k, v, mask=visible, is_causal=causal, implementation=implementation)


def splash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    query_ids: jax.Array,
    key_ids: jax.Array,
    *,
    causal: bool,
    interpret: bool = False,
) -> jax.Array:
    """Attends with the TPU's splash kernel, which stores nothing of [time, time]. With `interpret`, a CPU runs it."""
    shape = q.shape[1], k.shape[1]
    mask = splash_kernel.CausalMask(shape) if causal else splash_kernel.FullMask(shape)
    block = next(size for size in (4 * TILE, 2 * TILE, TILE) if not (shape[0] % size or shape[1] % size))
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"
    kernel = splash_kernel.make_splash_mha_single_device(
        splash_kernel.MultiHeadMask([mask] * q.shape[2]),
        block_sizes=splash_kernel.BlockSizes(**dict.fromkeys(names, block)),
        interpret=interpret,
    )

    @jax.vmap
    def by_row(q: jax.Array, k: jax.Array, v: jax.Array, query_ids: jax.Array, key_ids: jax.Array) -> jax.Array:
        heads_first = partial(jnp.swapaxes, axis1=0, axis2=1)
        scaled = q * q.shape[-1] ** -0.5  # The kernel does not scale the scores.
        ids = splash_kernel.SegmentIds(query_ids, key_ids)
        return heads_first(kernel(heads_first(scaled), heads_first(k), heads_first(v), segment_ids=ids))

    mesh = jax.typeof(q).sharding.mesh
    if not mesh.empty:  # The compiler cannot split a kernel, so each device is given its own rows.
        rows = jax.P(mesh.axis_names)
        by_row = jax.shard_map(by_row, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return by_row(q, k, v, query_ids, key_ids)

"""Trains a small encoder-decoder on length buckets or on packed pairs. Each shape is compiled before step 0.

    python examples/train_seq2seq.py                # from standard-library functions to their docstrings
    python examples/train_seq2seq.py --packed 128   # several pairs to a row, in one shape
    python examples/train_seq2seq.py --source train.en --target train.de

Line i of the target translates line i of the source. Words are split on whitespace.
"""

import argparse
import ast
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from attention import attention
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js

Batch = dict[str, jax.Array]

HELD_OUT = 0.1
MAX_WORDS = 40


# The data


def documented_functions() -> Iterator[tuple[str, str]]:
    """Yields the source of each function in the standard library's one-file modules, and its docstring's first line."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            docstring = ast.get_docstring(node) if isinstance(node, ast.FunctionDef) else None
            if docstring:
                del node.body[0]  # The source must not give the answer away.
                yield ast.unparse(node), docstring.partition("\n")[0]


def write_pairs(source: Path, target: Path) -> None:
    for path, texts in zip((source, target), zip(*documented_functions(), strict=True), strict=True):
        lines = (" ".join(re.findall("[a-z]+", text.lower())[:MAX_WORDS]) for text in texts)
        path.write_text("".join(f"{line}\n" for line in lines))


def prepare_side(text: Path, folder: Path, vocab_size: int) -> tuple[js.Vocabulary, js.Corpus]:
    with text.open("rb") as lines:
        training_lines = max(int(sum(1 for _ in lines) * (1 - HELD_OUT)), 1)
    # Leaving out words that occur once teaches the model about unknown words, which held-out text is full of.
    vocabulary = js.Vocabulary.build(text, min_count=2, max_size=vocab_size, max_lines=training_lines, format="lines")
    return vocabulary, js.prepare(text, folder, tokenizer=vocabulary, format="lines", overwrite=True, progress=False)


# The model


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """Returns position encodings without parameters, so that one model serves rows of any width."""
    angles = positions[..., None] * jnp.geomspace(1, 1e-3, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def as_packed(batch: Batch) -> Batch:
    """Gives a bucket the fields of packed rows, since its row is a packed row that holds one pair."""
    if "segment_ids" in batch:
        return batch
    source, target = (jnp.arange(batch[name].shape[1])[None] for name in ("encoder_inputs", "targets"))
    return batch | {
        "encoder_segment_ids": (source < batch["encoder_lengths"][:, None]).astype(jnp.int32),
        "encoder_positions": source,
        "segment_ids": jnp.ones_like(batch["targets"]),  # Causal attention hides this side's padding.
        "positions": target,
    }


class Attention(nnx.Module):
    """Attends within each pair, by segment ids. Padding is segment 0, so no pair sees it."""

    def __init__(self, width: int, rngs: nnx.Rngs, causal: bool = False) -> None:
        self.causal = causal
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.query = nnx.LinearGeneral(width, (2, width // 2), use_bias=False, rngs=rngs)
        self.key_value = nnx.LinearGeneral(width, (4, width // 2), use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array, ids: jax.Array, key_ids: jax.Array, memory: jax.Array | None = None) -> jax.Array:
        normed = self.norm(x)
        k, v = jnp.split(self.key_value(normed if memory is None else memory), 2, axis=2)
        return x + self.out(attention(self.query(normed), k, v, ids, key_ids, causal=self.causal).reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(nnx.relu(self.up(self.norm(x))))


class EncoderDecoder(nnx.Module):
    def __init__(self, source_ids: int, target_ids: int, width: int, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.normal(1.0)
        self.source_embed = nnx.Embed(source_ids, width, embedding_init=init, rngs=rngs)
        self.target_embed = nnx.Embed(target_ids, width, embedding_init=init, rngs=rngs)
        self.encoder_attention = Attention(width, rngs)
        self.encoder_mlp = FeedForward(width, rngs)
        self.decoder_attention = Attention(width, rngs, causal=True)
        self.decoder_mlp = FeedForward(width, rngs)
        self.cross_attention = Attention(width, rngs)
        self.encoder_norm = nnx.RMSNorm(width, rngs=rngs)
        self.decoder_norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, target_ids, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        source = batch["encoder_segment_ids"]
        target = batch["segment_ids"]
        x = self.source_embed(batch["encoder_inputs"])
        x = self.encoder_attention(x + sinusoids(batch["encoder_positions"], x.shape[-1]), source, source)
        memory = self.encoder_norm(self.encoder_mlp(x))

        y = self.target_embed(batch["decoder_inputs"])
        y = self.decoder_attention(y + sinusoids(batch["positions"], y.shape[-1]), target, target)
        y = self.decoder_mlp(self.cross_attention(y, target, source, memory))
        return self.head(self.decoder_norm(y))


# Training and evaluation


def loss_sums(model: EncoderDecoder, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the sum of the weighted losses, and the sum of the weights. Padding and filler rows weigh 0."""
    logits = model(as_packed(batch))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return (losses * batch["weights"]).sum(), batch["weights"].sum()


def compile_ahead(step: Any, state: Any, loader: js.Loader) -> Callable[[Any, Batch], Any]:
    """Returns the jitted `step`, compiled for each of the loader's shapes. Any other shape is an error, not a stall."""
    compiled = {spec["targets"].shape: step.lower(state, spec).compile() for spec in loader.specs}
    print(f"compiled {step.__name__} {len(compiled)} times, for {', '.join(map(str, compiled))}", flush=True)
    return lambda state, batch: compiled[batch["targets"].shape](state, batch)


def train(model: EncoderDecoder, loader: js.Loader, steps: int, replicated: NamedSharding) -> None:
    optimizer = optax.adamw(optax.cosine_decay_schedule(4e-3, steps))
    graph, params = nnx.split(model)

    def mean_loss(params: nnx.State, batch: Batch) -> jax.Array:
        total, weight = loss_sums(nnx.merge(graph, params), batch)
        return total / weight

    def train_step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        params, optimizer_state = state
        loss, gradients = jax.value_and_grad(mean_loss)(params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    state = jax.device_put((params, optimizer.init(params)), replicated)
    step = compile_ahead(jax.jit(train_step, out_shardings=replicated), state, loader)
    for batch in islice(loader, steps):
        state, loss = step(state, batch)
        loss.block_until_ready()  # Many queued steps can deadlock JAX's CPU devices.
        if loader.step in (1, steps) or loader.step % 50 == 0:
            print(f"step {loader.step:4d}  loss {float(loss):.4f}", flush=True)
    nnx.update(model, state[0])


def evaluate(model: EncoderDecoder, loader: js.Loader) -> tuple[float, int]:
    """Returns the loss and the number of targets. A mean of the batches' means would overrate short lines."""
    graph, params = nnx.split(model)

    def eval_step(params: nnx.State, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return loss_sums(nnx.merge(graph, params), batch)

    step = compile_ahead(jax.jit(eval_step), params, loader)
    total, weight = np.sum([jax.device_get(step(params, batch)) for batch in loader], axis=0, dtype=np.float64)
    return total / weight, int(weight)


# The program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, metavar="FILE")
    parser.add_argument("--target", type=Path, metavar="FILE")
    parser.add_argument("--workdir", type=Path, default=Path("runs/train_seq2seq"), help="for the corpora")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--num-buckets", type=int, default=4, help="more give less padding and more compilations")
    parser.add_argument("--packed", type=int, metavar="LENGTH", help="train on pairs packed in rows of this length")
    parser.add_argument("--vocab-size", type=int, default=2000, help="the most ids on each side")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if (args.source is None) != (args.target is None):
        parser.error("--source and --target go together")
    if args.steps < 1 or args.width < 2 or args.width % 2:
        parser.error("--steps must be at least 1, and --width even")
    return args


def main() -> None:
    args = parse_arguments()
    args.workdir.mkdir(parents=True, exist_ok=True)
    if args.source is None:
        args.source = args.workdir / "functions.txt"
        args.target = args.workdir / "docstrings.txt"
        write_pairs(args.source, args.target)

    source_words, source = prepare_side(args.source, args.workdir / "source", args.vocab_size)
    target_words, target = prepare_side(args.target, args.workdir / "target", args.vocab_size)
    # The check in `bucketed` would see only the parts, whose lengths can agree where the files' do not.
    if len(source) != len(target) or len(source) < 10:
        sys.exit(f"the source has {len(source)} lines and the target {len(target)}; both need the same 10 or more")
    train_pair, held_out_pair = zip(*(side.split([1 - HELD_OUT, HELD_OUT]) for side in (source, target)), strict=True)
    batches = js.bucketed(*train_pair, batch_size=args.batch_size, num_buckets=args.num_buckets, seed=args.seed)
    # An exact loss cuts nothing, so held-out lines longer than any in training get a bucket of their own.
    held_out = js.bucketed(*held_out_pair, batch_size=args.batch_size, boundaries=batches.boundaries, overlong="keep")
    print(f"{len(source):,} pairs, {len(source_words):,} source ids, {len(target_words):,} target ids")
    print(f"buckets: {len(batches)} steps an epoch, widths {batches.boundaries}, fill {batches.fill:.1%}")
    training = batches.repeat()
    evaluations = {"held-out": held_out}
    if args.packed is not None:
        rows = js.packed(train_pair[0], args.packed, target=train_pair[1], seed=args.seed)
        print(f"packed: {len(rows) / args.batch_size:.1f} steps an epoch, fill {rows.fill:.1%}")
        training = rows.repeat().batch(args.batch_size)
        longest = max(args.packed, *held_out.boundaries)
        packed = js.packed(held_out_pair[0], longest, target=held_out_pair[1])
        evaluations["packed held-out"] = packed.batch(args.batch_size)

    mesh = Mesh(jax.devices(), ("data",))
    by_row = NamedSharding(mesh, P("data"))
    replicated = NamedSharding(mesh, P())
    model = EncoderDecoder(len(source_words), len(target_words), args.width, nnx.Rngs(args.seed))
    with js.Loader(training, by_row) as loader:
        train(model, loader, args.steps, replicated)
    for name, epoch in evaluations.items():
        with js.Loader(epoch, by_row) as loader:
            loss, targets = evaluate(model, loader)
        print(f"{name} loss {loss:.6f} over {targets:,} tokens")


if __name__ == "__main__":
    main()

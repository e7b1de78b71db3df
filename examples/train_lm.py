"""Trains a small byte-level transformer. Kill it at any moment and run it again: the losses are the same.

    python examples/train_lm.py                     # on the source of Python's standard library
    python examples/train_lm.py --text books/ --workdir runs/books

On a cluster, run it once on each host, with a --workdir that all of them share:

    python examples/train_lm.py --distributed       # where JAX detects the cluster: Slurm, Cloud TPU, ...
    python examples/train_lm.py --coordinator HOST:PORT --num-processes 2 --process-id 0
"""

import argparse
import os
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from attention import attention
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js

Batch = dict[str, jax.Array]

HEAD_SIZE = 32
MAX_HELD_OUT_ROWS = 512


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


# The data


def standard_library() -> list[Path]:
    # Some of the test files are not UTF-8, on purpose.
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - skipped
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(path for path in files if path.stat().st_size)


def prepared_corpus(text: list[str] | None, folder: Path) -> js.Corpus:
    if jax.process_index() == 0:
        # Bytes are quick to prepare, so every run does it and the corpus is never stale. The same text gives the
        # same fingerprint, which is what a checkpoint checks. Run `jaxstream prepare` once for a large corpus.
        try:
            js.prepare(text or standard_library(), folder, tokenizer="bytes", format="files", overwrite=True)
        except (js.DataError, OSError) as error:
            sys.exit(str(error))
    multihost_utils.sync_global_devices("prepared")
    return js.open_tokens(folder)


def split_rows(corpus: js.Corpus, seq_len: int) -> list[js.Rows]:
    """Returns training and held-out rows. The text may be one long document, so the last rows are held out."""
    if corpus.num_tokens < 3:
        sys.exit("the text is too short to hold any of it out")
    rows = js.windows(corpus, min(seq_len, (corpus.num_tokens - 1) // 2))
    held_out = min(max(len(rows) // 10, 1), MAX_HELD_OUT_ROWS)
    cut = len(rows) - held_out
    training = js.SequentialSampler(len(rows), num_samples=cut)
    rest = js.SequentialSampler(len(rows), start_index=cut)
    return [rows.sample(training), rows.sample(rest)]


# The model


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies a rotary position encoding to [batch, time, heads, size]."""
    angles = positions[..., None, None] * jnp.geomspace(1, 1e-3, HEAD_SIZE // 2)
    first, second = jnp.split(x, 2, axis=-1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, HEAD_SIZE)
        q, k, v = jnp.split(heads, 3, axis=2)
        # A row can hold several documents, and a token sees only its own.
        attended = attention(rotate(q, positions), rotate(k, positions), v, segment_ids, segment_ids, causal=True)
        x += self.out(attended.reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, vocab_size, rngs=rngs)

    def __call__(self, inputs: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x, segment_ids, positions)
        return self.head(self.norm(x))


# Training and evaluation


class TrainState(NamedTuple):
    params: nnx.State
    optimizer: optax.OptState


@partial(jax.jit, static_argnums=0)
def loss_sums(graph: nnx.GraphDef, params: nnx.State, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the sum of the weighted losses, and the sum of the weights. Padding and filler rows weigh 0."""
    logits = nnx.merge(graph, params)(batch["inputs"], batch["segment_ids"], batch["positions"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return (losses * batch["weights"]).sum(), batch["weights"].sum()


def train_step(
    graph: nnx.GraphDef, optimizer: optax.GradientTransformation, state: TrainState, batch: Batch
) -> tuple[TrainState, jax.Array]:
    def mean_loss(params: nnx.State) -> jax.Array:
        total, weight = loss_sums(graph, params, batch)
        return total / jnp.maximum(weight, 1)

    loss, gradients = jax.value_and_grad(mean_loss)(state.params)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state), loss


def evaluate(graph: nnx.GraphDef, params: nnx.State, batches: js.Batches, sharding: NamedSharding) -> tuple[float, int]:
    """Returns the loss and the number of targets. A mean of the batches' means would overrate the last batch."""
    with js.Loader(batches, sharding) as loader:
        sums = [jax.device_get(loss_sums(graph, params, batch)) for batch in loader]
    total, weight = np.sum(sums, axis=0, dtype=np.float64)
    return total / weight, int(weight)


# Checkpoints


def save(manager: ocp.CheckpointManager, state: TrainState, loader: js.Loader, sizes: dict[str, int]) -> None:
    # One atomic checkpoint holds them all, so the model and the data can never be at different steps.
    items = ocp.args.Composite(
        model=ocp.args.StandardSave(state), loader=ocp.args.JsonSave(loader.get_state()), sizes=ocp.args.JsonSave(sizes)
    )
    manager.save(loader.step, args=items, force=True)
    say(f"saved step {loader.step}")


def restore(manager: ocp.CheckpointManager, like: TrainState, loader: js.Loader, sizes: dict[str, int]) -> TrainState:
    step = manager.latest_step()
    saved = manager.restore(step, args=ocp.args.Composite(loader=ocp.args.JsonRestore(), sizes=ocp.args.JsonRestore()))
    if saved["sizes"] != sizes:
        sys.exit(f"{manager.directory} holds a model with {saved['sizes']}, not {sizes}; use another --workdir")
    try:
        loader.set_state(saved["loader"])
    except ValueError as error:
        sys.exit(f"{manager.directory} holds a run on other batches; use another --workdir\n{error}")
    return manager.restore(step, args=ocp.args.Composite(model=ocp.args.StandardRestore(like)))["model"]


# The program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", nargs="+", metavar="PATH", help="files, folders or globs; a file is a document")
    parser.add_argument("--workdir", type=Path, default=Path("runs/train_lm"), help="for the corpus and checkpoints")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=16, help="rows in a step, over all devices of all hosts")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--cpu-devices", type=int, default=4, help="devices in a process, without an accelerator")
    parser.add_argument("--distributed", action="store_true", help="join a cluster that JAX can detect")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address, in a manual cluster")
    parser.add_argument("--num-processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if args.width < HEAD_SIZE or args.width % HEAD_SIZE:
        parser.error(f"--width is {args.width}; use a multiple of {HEAD_SIZE}")
    if min(args.log_every, args.save_every) < 1:
        parser.error("--log-every and --save-every must be at least 1")
    if [args.coordinator, args.num_processes, args.process_id].count(None) not in (0, 3):
        parser.error("--coordinator, --num-processes and --process-id go together")
    return args


def start_jax(args: argparse.Namespace) -> None:
    # By default a GPU adds numbers in an order that varies, and no two runs agree bit for bit.
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true " + os.environ.get("XLA_FLAGS", "")
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        # The coordinator would listen on every interface, which a cluster on one machine has no need of.
        loopback = args.coordinator.startswith(("127.", "localhost:", "[::1]:"))
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            coordinator_bind_address=args.coordinator if loopback else None,
            cluster_detection_method="deactivate",
        )
    elif args.distributed:
        jax.distributed.initialize()


def main() -> None:
    args = parse_arguments()
    start_jax(args)
    workdir = args.workdir.expanduser().resolve()
    mesh = Mesh(jax.devices(), ("data",))
    by_row = NamedSharding(mesh, P("data"))
    replicated = NamedSharding(mesh, P())
    say(f"{mesh.size} {jax.default_backend()} devices in {jax.process_count()} process(es)")

    corpus = prepared_corpus(args.text, workdir / "corpus")
    train_rows, held_out_rows = split_rows(corpus, args.seq_len)
    batches = train_rows.shuffle(args.seed).repeat().batch(args.batch_size)
    say(f"{len(corpus):,} documents, {corpus.num_tokens:,} tokens, {len(train_rows):,} training rows")

    sizes = {"vocab_size": corpus.vocab_size, "width": args.width, "layers": args.layers}

    def new_model() -> Transformer:
        return Transformer(**sizes, rngs=nnx.Rngs(args.seed))

    def new_state() -> TrainState:
        params = nnx.state(new_model())
        return TrainState(params, optimizer.init(params))

    # The schedule does not depend on --steps, so a finished run can be made longer.
    schedule = optax.warmup_constant_schedule(0, args.learning_rate, warmup_steps=10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    graph = nnx.graphdef(nnx.eval_shape(new_model))
    initialise = jax.jit(new_state, out_shardings=replicated)
    step = jax.jit(partial(train_step, graph, optimizer), out_shardings=replicated, donate_argnums=0)

    # Keeping two leaves a whole checkpoint even if the kill comes while one is written and another deleted.
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with (
        ocp.CheckpointManager(workdir / "checkpoints", options=options) as manager,
        js.Loader(batches, by_row) as loader,
    ):
        if manager.latest_step() is None:
            state = initialise()
        else:
            state = restore(manager, initialise.eval_shape(), loader, sizes)
            say(f"{'resuming from' if loader.step < args.steps else 'already finished at'} step {loader.step}")
        loader.check_hosts()

        while loader.step < args.steps:
            state, loss = step(state, next(loader))
            loss.block_until_ready()  # Many queued steps can deadlock JAX's CPU devices.
            last = loader.step == args.steps
            if last or loader.step == 1 or loader.step % args.log_every == 0:
                say(f"step {loader.step:4d}  loss {float(loss):#.9g}")  # Nine digits tell any two float32s apart.
            if last or loader.step % args.save_every == 0:
                save(manager, state, loader, sizes)

    loss, targets = evaluate(graph, state.params, held_out_rows.batch(args.batch_size), by_row)
    say(f"held-out loss {loss:#.9g} over {targets:,} tokens")


if __name__ == "__main__":
    main()

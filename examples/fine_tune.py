"""Fine-tunes the model of train_lm.py on conversations, and then takes DPO steps on preference pairs.

    python examples/fine_tune.py                        # from new weights
    python examples/fine_tune.py --base runs/train_lm   # from the last checkpoint of train_lm.py

The conversations teach it to add digits, in two tones. The pairs prefer the polite one.
"""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from train_lm import Batch, TrainState, Transformer, train_step

import jaxstream as js

# Bytes have no chat template. A real tokenizer brings its own.
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
BETA = 0.1


def write_data(folder: Path) -> None:
    pairs = [
        {"prompt": f"{a}+{b}?", "chosen": f"Gladly: {a + b}.", "rejected": f"Just {a + b}."}
        for a, b in itertools.product(range(10), repeat=2)
    ]
    rng = random.Random(0)
    chats = []
    for _ in range(1000):
        said = [
            (pair["prompt"], pair[rng.choice(["chosen", "rejected"])]) for pair in rng.sample(pairs, rng.randint(1, 3))
        ]
        turns = zip(itertools.cycle(["user", "assistant"]), itertools.chain(*said))
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in {"chats": chats, "pairs": pairs}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def log_likelihood(graph: nnx.GraphDef, params: nnx.State, batch: Batch, side: str) -> jax.Array:
    """Returns the log-likelihood of each row's answer. The prompt and the padding weigh 0."""
    logits = nnx.merge(graph, params)(*(batch[f"{side}/{name}"] for name in ("inputs", "segment_ids", "positions")))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[f"{side}/targets"])
    return -(losses * batch[f"{side}/weights"]).sum(axis=1)


def dpo_step(
    graph: nnx.GraphDef, optimizer: optax.GradientTransformation, reference: nnx.State, state: TrainState, batch: Batch
) -> tuple[TrainState, jax.Array]:
    def margin(params: nnx.State) -> jax.Array:
        return log_likelihood(graph, params, batch, "chosen") - log_likelihood(graph, params, batch, "rejected")

    def mean_loss(params: nnx.State) -> jax.Array:
        return jnp.mean(-jax.nn.log_sigmoid(BETA * (margin(params) - margin(reference))))

    loss, gradients = jax.value_and_grad(mean_loss)(state.params)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state), loss


def adamw(rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.warmup_constant_schedule(0, rate, 10)))


def base_model(workdir: Path | None) -> tuple[nnx.GraphDef, nnx.State]:
    if workdir is None:
        return nnx.split(Transformer(vocab_size=258, width=64, layers=2, rngs=nnx.Rngs(0)))
    if not any(workdir.glob("checkpoints/*")):
        sys.exit(f"{workdir} holds no checkpoint; give --base the --workdir of a run of train_lm.py")
    with ocp.CheckpointManager(workdir.resolve() / "checkpoints") as manager:
        restore = partial(manager.restore, manager.latest_step())
        sizes = restore(args=ocp.args.Composite(sizes=ocp.args.JsonRestore()))["sizes"]
        graph, params = nnx.split(Transformer(**sizes, rngs=nnx.Rngs(0)))
        like = TrainState(params, adamw(0).init(params))  # The checkpoint holds such an optimizer's state too.
        saved = restore(args=ocp.args.Composite(model=ocp.args.StandardRestore(like)))["model"]
    return graph, jax.device_get(saved.params)


def train(name: str, step: Callable, state: TrainState, batches: js.Batches, steps: int) -> nnx.State:
    step = jax.jit(step)
    with js.Loader(batches) as loader:
        for batch in itertools.islice(loader, steps):
            state, loss = step(state, batch)
            loss.block_until_ready()  # Many queued steps can deadlock JAX's CPU devices.
            if loader.step in (1, steps) or loader.step % 20 == 0:
                print(f"{name} step {loader.step:4d}  loss {float(loss):.4f}", flush=True)
    return state.params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", type=Path, help="the --workdir of a run of train_lm.py")
    parser.add_argument("--workdir", type=Path, default=Path("runs/fine_tune"), help="for the data")
    parser.add_argument("--steps", type=int, default=100, help="of each of the two stages")
    args = parser.parse_args()
    write_data(args.workdir)

    def prepared(file: str, field: str, **options: str) -> js.Corpus:
        path = args.workdir / file
        return js.prepare(path, args.workdir / field, messages_field=field, chat_template=TEMPLATE, **options)

    chats = js.packed(prepared("chats.jsonl", "messages"), 128, max_segments=4)
    sides = {side: prepared("pairs.jsonl", side, prompt_field="prompt") for side in ("chosen", "rejected")}
    pairs = js.padded(sides, 40)

    graph, params = base_model(args.base)
    optimizer = adamw(5e-3)
    step = partial(train_step, graph, optimizer)
    state = TrainState(params, optimizer.init(params))
    params = train("tuning", step, state, chats.shuffle(0).repeat().batch(16), args.steps)

    optimizer = adamw(3e-4)
    step = partial(dpo_step, graph, optimizer, params)
    state = TrainState(params, optimizer.init(params))
    train("DPO", step, state, pairs.shuffle(0).repeat().batch(16), args.steps)


if __name__ == "__main__":
    main()

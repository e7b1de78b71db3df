"""Trains a tiny language model on the text files that you name. Stop it and run it again: it carries on exactly."""

import os
import sys

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jaxstream as js

corpus = js.prepare(sys.argv[1:], "runs/quickstart/corpus", tokenizer="bytes", format="files")
batches = js.windows(corpus, seq_len=64).shuffle(seed=0).repeat().batch(16)

jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",)))  # The loader splits each batch over these devices.
rngs, size = nnx.Rngs(0), corpus.vocab_size
context = nnx.Conv(32, 64, kernel_size=4, padding="CAUSAL", rngs=rngs)
model = nnx.Sequential(nnx.Embed(size, 32, rngs=rngs), context, nnx.relu, nnx.Linear(64, size, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, batch):
    def mean_loss(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["inputs"]), batch["targets"])
        return (losses * batch["weights"]).sum() / batch["weights"].sum()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss


with ocp.CheckpointManager(os.path.abspath("runs/quickstart/checkpoints")) as manager, js.Loader(batches) as loader:
    if (step := manager.latest_step()) is not None:
        state = ocp.args.StandardRestore(nnx.state((model, optimizer)))
        saved = manager.restore(step, args=ocp.args.Composite(state=state, data=ocp.args.JsonRestore()))
        nnx.update((model, optimizer), saved["state"])
        loader.set_state(saved["data"])
    while loader.step < 150:
        loss = train_step(model, optimizer, next(loader))
        if loader.step % 50 == 0:
            print(f"step {loader.step}  loss {loss:.7f}")
            state, data = ocp.args.StandardSave(nnx.state((model, optimizer))), ocp.args.JsonSave(loader.get_state())
            manager.save(loader.step, args=ocp.args.Composite(state=state, data=data))

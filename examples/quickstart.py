"""Trains a tiny language model on the text files that you name. Run it again, and it resumes."""

import os
import sys

import jax
import optax
from flax import nnx
from orbax.checkpoint import CheckpointManager, args

import jaxstream as js

corpus = js.prepare(sys.argv[1:], "runs/quickstart/corpus", tokenizer="bytes", format="files")
batches = js.windows(corpus, seq_len=64).shuffle(seed=0).repeat().batch(16)

jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",)))  # Each batch is split over these.
rngs = nnx.Rngs(0)
embed = nnx.Embed(corpus.vocab_size, 32, rngs=rngs)
head = nnx.Linear(64, corpus.vocab_size, rngs=rngs)
model = nnx.Sequential(embed, nnx.Conv(32, 64, 4, padding="CAUSAL", rngs=rngs), nnx.relu, head)
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, batch):
    def mean_loss(model):
        logits = model(batch["inputs"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return (losses * batch["weights"]).sum() / batch["weights"].sum()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss


folder = os.path.abspath("runs/quickstart/checkpoints")
with CheckpointManager(folder) as manager, js.Loader(batches) as loader:
    step = manager.latest_step()
    if step is not None:
        state = args.StandardRestore(nnx.state((model, optimizer)))
        saved = manager.restore(step, args=args.Composite(state=state, data=args.JsonRestore()))
        nnx.update((model, optimizer), saved["state"])
        loader.set_state(saved["data"])
    while loader.step < 60:
        loss = float(train_step(model, optimizer, next(loader)))
        if loader.step % 20 == 0:
            print(f"step {loader.step}  loss {loss:.7f}")
            state = args.StandardSave(nnx.state((model, optimizer)))
            data = args.JsonSave(loader.get_state())
            manager.save(loader.step, args=args.Composite(state=state, data=data))

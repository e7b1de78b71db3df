"""Trains a tiny language model on the text files that you name."""

import sys

import jax
import optax
from flax import nnx

import jaxstream as js

corpus = js.prepare(sys.argv[1:], "runs/quickstart", tokenizer="bytes", format="files")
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


with js.Loader(batches) as loader:
    while loader.step < 60:
        loss = float(train_step(model, optimizer, next(loader)))
        if loader.step % 20 == 0:
            print(f"step {loader.step}  loss {loss:.7f}")

later = batches[1_000_000]["inputs"][0]  # Any step can be read, without those before it.
print("step 1,000,000 will begin with", bytes(later[later < 256].tolist()))

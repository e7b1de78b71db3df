"""Tunix's supervised trainer, on a bigram model."""

import jax
import numpy as np
import pytest

import jaxstream as js

peft_trainer = pytest.importorskip("tunix.sft.peft_trainer", reason="run `make frameworks`")

import optax  # noqa: E402
from flax import nnx  # noqa: E402
from tunix.sft.hooks import TrainingHooks  # noqa: E402


class Bigram(nnx.Module):
    def __init__(self):
        self.logits = nnx.Param(jax.numpy.zeros((8, 8)))


def loss(model, inputs, targets, weights):
    losses = optax.softmax_cross_entropy_with_integer_labels(model.logits[...][inputs], targets)
    return (losses * weights).sum() / weights.sum()


class Evaluations(TrainingHooks):
    def __init__(self):
        self.losses = []

    def on_eval_step_end(self, trainer, total):
        self.losses.append(float(total))

    def nothing(self, *_):
        pass

    on_train_start = on_train_end = on_train_step_start = on_train_step_end = on_eval_step_start = nothing


@pytest.mark.filterwarnings("ignore:`with mesh:DeprecationWarning")  # Tunix looks for its mesh there.
def test_tunix_trains_and_evaluates_again_and_again(tmp_path):
    rows = js.windows(js.write_tokens(tmp_path, [np.arange(150) % 8]), 8)
    fields = "inputs", "targets", "weights"
    config = peft_trainer.TrainingConfig(eval_every_n_steps=4, max_steps=12)
    trainer = peft_trainer.PeftTrainer(Bigram(), optax.sgd(5.0), config).with_loss_fn(loss)
    trainer.with_training_hooks(evaluations := Evaluations())
    mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    sharding = jax.NamedSharding(mesh, jax.P("fsdp"))
    with (
        mesh,
        js.Loader(rows.shuffle(0).repeat().batch(8).select(*fields), sharding) as train,
        js.Loader(rows.batch(8).select(*fields), sharding, rewind=True) as held_out,
    ):
        trainer.train(train, held_out)
    assert trainer.train_steps == 12 and held_out.stats.batches == 4 * len(held_out) == 12
    assert evaluations.losses[0] == pytest.approx(len(held_out) * np.log(8))
    assert evaluations.losses == sorted(evaluations.losses, reverse=True) and evaluations.losses[-1] < 1

"""Keras 3 on JAX, against NumPy and against Keras itself on arrays."""

import os
import re

import numpy as np
import pytest

import jaxstream as js
from tests.support import ROOT

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras", reason="run `make frameworks`")

X = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
Y = X @ np.array([[1], [-2], [3]], np.float32) + 5


def weighted(batch):
    return batch["x"], batch["y"], batch["mask"].astype("float32")


def loader_of(rows, size):
    return js.Loader(rows.batch(size), into=weighted)


def linear():
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer="ones")]
    )
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.SGD(0.1), loss, weighted_metrics=["mae"])
    return model


def error_of(model):
    kernel, bias = model.get_weights()
    return np.abs(X @ kernel + bias - Y).mean()


def test_keras_fits_and_evaluates_with_filler_rows_weighing_nothing():
    rows, model, plain = js.records({"x": X, "y": Y}), linear(), linear()
    errors = []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: errors.append(error_of(model)))
    with loader_of(rows, 8) as train, loader_of(rows, 16) as held_out:
        options = {"epochs": 3, "shuffle": False, "verbose": 0}
        run = model.fit(train.to_grain(), validation_data=held_out.to_grain(), callbacks=[record], **options)
        final = model.evaluate(held_out.to_grain(), verbose=0, return_dict=True)
    plain.fit(X, Y, batch_size=8, **options)  # Its last batch has five rows, and no filler.
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    np.testing.assert_allclose([*run.history["val_mae"], final["mae"]], [*errors, errors[-1]], rtol=1e-5)
    assert errors[-1] < errors[0] / 2


def test_the_manuals_recipe_learns():
    section = (ROOT / "docs/frameworks.md").read_text().partition("## Keras")[2]
    rows = js.records({"x": X, "y": Y})
    model = linear()
    before = error_of(model)
    names = {"batches": rows.shuffle(0).repeat().batch(8), "held_out": rows.batch(8)}
    exec(re.search(r"(?s)```py\n(.*?)```", section)[1], {"js": js, "keras": keras, "model": model, **names})
    assert model.optimizer.iterations == 90 and error_of(model) < before / 2


def test_keras_takes_an_endless_loader_as_a_generator():
    model = linear()
    with loader_of(js.records({"x": X, "y": Y}).shuffle(0).repeat(), 8) as loader:
        model.fit((batch for batch in loader), steps_per_epoch=20, epochs=2, shuffle=False, verbose=0)
    assert loader.step >= 40 and error_of(model) < 0.05

"""What a loader refuses by a rule, and the rules that it keeps lifted."""

import numpy as np
import pytest

import jaxstream as js
from jaxstream import rules
from tests.support import numbers

TIMES = 1.7e9 + np.arange(4.0)
RNG = np.random.default_rng(0)


def first_batch(values, **options):
    with js.Loader(js.records({"t": values}).batch(len(values)), **options) as loader:
        return next(loader)["t"]


@pytest.mark.parametrize(
    "values",
    [
        TIMES,
        1.7e9 + RNG.uniform(0, 3600, 64),
        1.7e9 + 86_400 * np.arange(8.0)[:, None] + 60 * np.arange(16),
        np.column_stack([RNG.normal(size=(4, 99)), TIMES]),
        np.stack([RNG.normal(1e9, 1e8, (4, 4)), 1e6 * np.arange(4)[:, None] + TIMES], axis=-1),
        np.r_[TIMES, np.nan, np.inf, 0, 0],
        2_460_000.5 + np.arange(8) / 24,
    ],
    ids=["seconds", "shuffled", "along rows", "one column", "one feature", "gaps", "Julian dates"],
)
def test_values_that_narrowing_makes_equal_are_refused(values):
    with js.Loader(js.records({"t": values}).batch(len(values))) as loader:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"field 't' holds .* become equal.*x64.*js\.allow\(\"narrowing\"\)"):
                next(loader)
    with js.allow("narrowing"):
        np.testing.assert_array_equal(first_batch(values), values.astype(np.float32))


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(290, 5, (256, 1000)),
        RNG.normal(3e6, 1e4, (4, 20_000)),
        RNG.normal(1.5e11, 1e9, 4096),
        np.exp(-np.arange(4 * 99.0)).reshape(4, 99),
        1 - 10.0 ** -np.arange(8.0, 16),
        np.array([0.1 + 0.2, 0.3] * 2),
        2e6 + np.spacing(2e6) * np.arange(4),
        np.full((4, 3), 1.7e9 + 1),
        1.7e9 + 3600 * np.arange(64.0),
        np.empty((4, 0)),
    ],
    ids=["warm", "wide", "far", "tiny", "saturated", "sums", "large sums", "constant", "hours", "empty"],
)
def test_ordinary_measurements_narrow(values):
    np.testing.assert_array_equal(first_batch(values), values.astype(np.float32))


@pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"threads": 2}, {"workers": 1}], ids=str)
def test_a_loader_lifts_its_own_rules_and_its_definitions_wherever_it_reads(options):
    with js.allow("replay"):
        batches = numbers(8).map(lambda row: {"allowed": " ".join(sorted(rules.allowed()))}).batch(4)
    with js.allow("narrowing"):
        loader = js.Loader(batches, **options)
    with loader:
        assert {text for batch in loader for text in batch["allowed"]} == {"narrowing replay"}
    assert not rules.allowed()

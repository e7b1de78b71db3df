"""The examples, each run as a script in a process of its own."""

import contextlib
import logging.handlers
import math
import os
import re
import shutil
import signal
import subprocess

import jax
import pytest

import jaxstream as js
from tests.cluster import reserved_address
from tests.forks import Fork, script
from tests.support import ROOT, eventually, finish, start_python

SMALL_LM = "--steps 40 --seq-len 32 --batch-size 8 --width 32 --layers 1 --log-every 1 --save-every 10".split()  # noqa: SIM905


def script_with_no_warning(*arguments):
    """Runs a script, and fails at its end if jaxstream has warned of anything."""
    warnings = logging.handlers.BufferingHandler(10**6)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("jaxstream").addHandler(warnings)
    script(*arguments)
    assert not warnings.buffer, [record.getMessage() for record in warnings.buffer]


@contextlib.contextmanager
def started(example, *flags, **config):
    """Compiling is most of a short run's time, so XLA does it in the quickest way, and the runs share the results."""
    config |= {
        "jax_compilation_cache_dir": os.path.join(os.environ["JAXSTREAM_CACHE"], "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,
    }
    # XLA stops at a flag that it does not know, so this one is kept to the version that it was tried with.
    quick = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"} if jax.__version_info__[:2] == (0, 10) else {}
    process = Fork(script_with_no_warning, ROOT / "examples" / f"{example}.py", *flags, env=quick, config=config)
    try:
        yield process
    finally:
        process.kill()


def run(example, *flags, status=0, **config):
    with started(example, *flags, **config) as process:
        out, err = process.communicate()
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(flags, status, out, err)


def found(pattern, output):
    match = re.search(pattern, output)
    assert match, output
    return match[1]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


def held_out(output):
    """The loss, and the number of tokens that it covers."""
    return float(found(r"held-out loss (\S+)", output)), int(found(r"over (\S+) tokens", output).replace(",", ""))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The working folder and the output of a whole run on the default text."""
    workdir = tmp_path_factory.mktemp("unbroken")
    return workdir, run("train_lm", *SMALL_LM, "--workdir", workdir).stdout


def test_no_example_lifts_a_rule():
    assert [path.name for path in (ROOT / "examples").glob("*.py") if "allow(" in path.read_text()] == []


def test_lm_loss_falls(unbroken):
    _, output = unbroken
    steps = losses(output)
    assert list(steps) == list(range(1, 41))
    assert max(steps[40], held_out(output)[0]) < steps[1] - 1.5


def test_lm_killed_and_run_again_gives_the_same_losses(unbroken, tmp_path):
    _, expected = unbroken
    with started("train_lm", *SMALL_LM, "--workdir", tmp_path) as process:
        # Step 20 is printed just before it is saved, so the kill tends to land inside that save.
        eventually(lambda: 20 in losses(process.output()) or process.returncode is not None, 400)
    finish(process, -signal.SIGKILL)

    output = run("train_lm", *SMALL_LM, "--workdir", tmp_path).stdout
    resumed = int(found(r"resuming from step (\d+)", output))
    assert losses(output) == {step: loss for step, loss in losses(expected).items() if step > resumed}
    assert held_out(output) == held_out(expected)


def test_lm_refuses_other_text_and_then_still_knows_that_it_finished(unbroken, tmp_path):
    workdir, expected = unbroken
    (tmp_path / "other.txt").write_text("some other text\n" * 100)
    refused = run("train_lm", *SMALL_LM, "--workdir", workdir, "--text", tmp_path / "other.txt", status=1)
    assert "data fingerprint" in refused.stderr
    assert not losses(refused.stdout)

    output = run("train_lm", *SMALL_LM, "--workdir", workdir).stdout
    assert "already finished at step 40" in output
    assert not losses(output)
    assert held_out(output) == held_out(expected)


def test_lm_on_two_processes_matches_one(unbroken, tmp_path):
    _, expected = unbroken
    flags = *SMALL_LM, "--workdir", tmp_path, "--cpu-devices", 2, "--num-processes", 2
    with (
        reserved_address() as address,
        started("train_lm", *flags, "--coordinator", address, "--process-id", 0) as first,
        started("train_lm", *flags, "--coordinator", address, "--process-id", 1) as second,
    ):
        output = finish(first)
        finish(second)
    assert "4 cpu devices in 2 process" in output
    # The batches are the same, but sums across processes round differently.
    assert losses(output) == pytest.approx(losses(expected), abs=5e-3)
    assert held_out(output) == pytest.approx(held_out(expected), abs=5e-3)


def test_embedding_learns_from_pk_batches_of_a_balanced_split(tmp_path):
    output = run("train_embedding", "--steps", 300, "--workdir", tmp_path).stdout
    before, after = (float(found(rf"accuracy {when}: (\S+)%", output)) for when in ("before", "after"))
    assert after > max(before + 10, 75)

    labels = found(r"first batch: \[(.*)\]", output).split(", ")
    assert [labels.count(label) for label in set(labels)] == [8] * 4
    train, rest = (js.FileList.from_json((tmp_path / name).read_text()) for name in ("train.json", "held_out.json"))
    assert not set(train) & set(rest)
    for part in train, rest:
        assert len({part.labels.count(label) for label in part.classes}) == 1


def test_mixture_changes_at_a_restart(tmp_path):
    flags = "--steps", 50, "--batch-size", 80, "--workdir", tmp_path
    output = finish(start_python(ROOT / "examples/change_mixture.py", *flags))  # With nothing imported beforehand.
    assert "steps 0 to 49: web 80.0%, code 20.0%" in output
    assert "steps 50 to 99: web 30.0%, code 50.0%, maths 20.0%" in output
    counts = dict(re.findall(r"(\w+): (\S+) rows in its own order", output))
    assert counts == {"web": "4,400", "code": "2,800", "maths": "800"}
    assert "was 0.8 and is 0.3" in found("refused: (.*)", output)


def test_seq2seq_compiles_once_a_shape_and_scores_every_held_out_token(tmp_path):
    flags = "--steps", 60, "--num-buckets", 2, "--width", 32, "--vocab-size", 300, "--workdir", tmp_path
    result = run("train_seq2seq", *flags, jax_log_compiles=True)
    for name in "train_step", "eval_step":
        assert f"compiled {name} 2 times" in result.stdout
        assert result.stderr.count(f"Finished XLA compilation of jit({name})") == 2

    loss, tokens = held_out(result.stdout)
    assert max(loss, losses(result.stdout)[60]) < math.log(300) - 1
    assert tokens == js.open_tokens(tmp_path / "target").split([0.9, 0.1])[1].num_tokens


def test_seq2seq_has_the_same_loss_over_an_epoch_packed_as_in_buckets(tmp_path):
    flags = "--steps", 40, "--num-buckets", 1, "--width", 32, "--vocab-size", 300, "--batch-size", 8
    output = run("train_seq2seq", *flags, "--packed", 96, "--workdir", tmp_path).stdout
    assert "compiled train_step 1 times, for (8, 96)" in output
    (loss, tokens), (packed_loss, packed_tokens) = map(held_out, re.findall("held-out loss .*", output))
    assert tokens == packed_tokens and loss < math.log(300) - 1
    assert packed_loss * tokens == pytest.approx(loss * tokens, rel=2e-6)


def test_the_forecast_beats_the_last_value_and_crosses_no_gap():
    result = run("forecast_series", "--steps", 200)
    error, naive = (float(found(rf"{name}: mean error (\S+)", result.stdout)) for name in ("model", "last value"))
    assert error < naive / 3
    assert found(r"longest step inside a row: (.*)", result.stdout) == "1 hours"


def test_training_from_raw_parquet_learns_and_resumes_exactly(tmp_path):
    whole = run("train_from_raw", "--steps", 40, "--workdir", tmp_path / "whole").stdout
    assert losses(whole)[40] < math.log(257) - 2 and re.search(r"began with .*\d\.parquet, row \d+", whole)
    for step in (tmp_path / "whole/checkpoints").glob("40"):
        shutil.rmtree(step)
    resumed = run("train_from_raw", "--steps", 40, "--workdir", tmp_path / "whole").stdout
    assert "resuming from step 20" in resumed and losses(resumed) == {40: losses(whole)[40]}

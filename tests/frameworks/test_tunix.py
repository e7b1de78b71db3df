"""The manual's recipes for Tunix, run as they are printed against its real trainers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstream as js
from tests.support import ROOT

peft_trainer = pytest.importorskip("tunix.sft.peft_trainer", reason="run `make frameworks`")

import optax  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402
from flax import nnx  # noqa: E402
from tunix.models.llama3 import model as llama3  # noqa: E402
from tunix.sft.dpo import dpo_trainer  # noqa: E402
from tunix.sft.hooks import TrainingHooks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`with mesh:DeprecationWarning")  # Tunix looks for its mesh there.

SECTION = (ROOT / "docs/frameworks.md").read_text().partition("## Tunix")[2]
SFT, DPO, RUN = re.findall(r"```py\n(.*?)```", SECTION, re.DOTALL)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
IDS = 258


class Bigram(nnx.Module):
    """Its logits start at 0, so one step of SGD shows exactly which pairs of tokens were trained on."""

    def __init__(self, sharding):
        self.logits = nnx.Param(jnp.zeros((IDS, IDS), device=sharding.update(spec=jax.P())))

    def __call__(self, input_tokens, positions, cache, attention_mask):
        return self.logits[...][input_tokens], None


class Evaluations(TrainingHooks):
    def __init__(self):
        self.losses = []

    def on_eval_step_end(self, trainer, loss):
        self.losses.append(float(loss))

    def nothing(self, *_):
        pass

    on_train_start = on_train_end = on_train_step_start = on_train_step_end = on_eval_step_start = nothing


@pytest.fixture(autouse=True)
def sharding():
    with jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp")) as mesh:
        yield jax.NamedSharding(mesh, jax.P("fsdp"))


def recipe(code, **names):
    names |= {"js": js, "jnp": jnp, "np": np}
    exec(code, names)
    return names


def conversations(folder, count):
    """Each has two turns. It also returns the answers."""
    answers = [[f"{'no ' * (n % 4)}{n}", f"yes {n % 7}!"] for n in range(count)]
    records = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, said, strict=True)
            ]
        }
        for said in (["Q?", first, "And?", second] for first, second in answers)
    ]
    return js.prepare(records, folder, messages_field="messages", chat_template=TEMPLATE, progress=False), answers


def preferences(folder, records):
    options = {"prompt_field": "prompt", "chat_template": TEMPLATE, "progress": False}
    return {side: js.prepare(records, folder / side, messages_field=side, **options) for side in ("chosen", "rejected")}


def pair_counts(answers, eos_id):
    """How often each token of these answers, or their EOS, follows each other token. A space comes before them."""
    counts = np.zeros((IDS, IDS))
    for answer in answers:
        ids = [*b" ", *answer.encode(), eos_id]
        np.add.at(counts, (ids[:-1], ids[1:]), 1)
    return counts


def ascent(counts):
    """The gradient of the log-likelihood of those pairs, where all logits are 0."""
    return counts - counts.sum(axis=1, keepdims=True) / IDS


def tiny_llama():
    sizes = {"embed_dim": 16, "hidden_dim": 16, "num_heads": 2, "head_dim": 8, "num_kv_heads": 2}
    config = llama3.ModelConfig(num_layers=1, vocab_size=IDS, rope_theta=100, norm_eps=1e-5, **sizes)
    return llama3.Llama3(config, rngs=nnx.Rngs(0))


def log_likelihoods(model, corpus):
    """Each document's, over its answers, from jaxstream's ordinary rows with one document each."""
    batch = js.padded(corpus, 128).batch(len(corpus))[0]
    causal = np.broadcast_to(np.tri(128, dtype=bool), (len(corpus), 128, 128))
    logits, _ = nnx.jit(lambda model: model(batch["inputs"], batch["positions"], None, causal))(model)
    return -(optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]) * batch["weights"]).sum(axis=1)


def test_the_default_loss_trains_on_every_answer_and_its_end_and_on_nothing_else(tmp_path, sharding):
    talks, answers = conversations(tmp_path, 40)
    model = Bigram(sharding)
    trainer = peft_trainer.PeftTrainer(
        model, optax.sgd(1.0), peft_trainer.TrainingConfig(eval_every_n_steps=9, max_steps=1)
    )
    batches = recipe(SFT, talks=talks, trainer=trainer)["batches"]
    with js.Loader(batches, sharding) as loader:
        trainer.train(loader)
    documents = [number for row in batches.explain(0) for number in row.documents]
    counts = pair_counts([answer for number in documents for answer in answers[number]], talks.eos_id)
    assert len(documents) > 16
    np.testing.assert_allclose(model.logits[...] * counts.sum(), ascent(counts), atol=1e-3)


def test_a_packed_batch_has_the_loss_of_its_conversations_one_by_one(tmp_path, sharding):
    talks, _ = conversations(tmp_path, 12)
    model = tiny_llama()
    expected = -log_likelihoods(model, talks).sum() / sum(talks.loss_mask(n).sum() for n in range(len(talks)))
    trainer = peft_trainer.PeftTrainer(model, optax.sgd(0.0), peft_trainer.TrainingConfig(eval_every_n_steps=9))
    trainer.with_training_hooks(evaluations := Evaluations())
    recipe(SFT, talks=talks, trainer=trainer)
    with js.Loader(js.packed(talks, 256, shift=False).batch(8), sharding, rewind=True) as held_out:
        trainer.train([], held_out)
    assert evaluations.losses == [pytest.approx(float(expected), rel=1e-5)]


def pairs_of_answers():
    return [{"prompt": "Why" + "?" * 3 * n, "chosen": f"Gladly {n}.", "rejected": "No" + "!" * n} for n in range(8)]


def test_dpo_trains_towards_the_chosen_answers_and_away_from_the_rejected(tmp_path, sharding):
    records = pairs_of_answers()
    sides = preferences(tmp_path, records)
    model = Bigram(sharding)
    config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=9, max_steps=1, beta=1.0)
    with js.Loader(recipe(DPO, sides=sides)["batches"], sharding) as loader:
        dpo_trainer.DPOTrainer(model, Bigram(sharding), optax.sgd(1.0), config).train(loader)
    chosen, rejected = (pair_counts([each[side] for each in records], sides[side].eos_id) for side in sides)
    np.testing.assert_allclose(model.logits[...] * 2 * len(records), ascent(chosen - rejected), atol=1e-3)


def test_dpo_scores_each_answer_after_its_whole_prompt(tmp_path, sharding):
    sides = preferences(tmp_path, pairs_of_answers())
    model = tiny_llama()
    margins = log_likelihoods(model, sides["chosen"]) - log_likelihoods(model, sides["rejected"])
    config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=9, beta=0.1)
    trainer = dpo_trainer.DPOTrainer(model, None, optax.sgd(0.0), config)
    trainer.with_training_hooks(evaluations := Evaluations())
    names = recipe(DPO, sides=sides)
    with js.Loader(names["pairs"].map(names["dpo_inputs"]).batch(8), sharding, rewind=True) as held_out:
        trainer.train([], held_out)
    assert evaluations.losses == [pytest.approx(float(-jax.nn.log_sigmoid(0.1 * margins).mean()), rel=1e-4)]


def test_a_resumed_run_reads_no_earlier_batch_and_ends_as_an_unbroken_one(tmp_path, sharding):
    talks, _ = conversations(tmp_path / "talks", 200)
    held_out_batches = js.packed(talks, 256, shift=False).batch(32)

    def run(name, steps):
        config = peft_trainer.TrainingConfig(
            eval_every_n_steps=2,
            max_steps=steps,
            gradient_accumulation_steps=2,
            checkpoint_root_directory=str(tmp_path / name),
            checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=100),
        )
        trainer = peft_trainer.PeftTrainer(Bigram(sharding), optax.sgd(50.0), config)
        trainer.with_training_hooks(evaluations := Evaluations())
        batches = recipe(SFT, talks=talks, trainer=trainer)["batches"]
        names = recipe(RUN, trainer=trainer, batches=batches, held_out_batches=held_out_batches, sharding=sharding)
        assert names["held_out"].stats.batches == len(evaluations.losses) * len(held_out_batches)
        return np.asarray(trainer.model.logits[...]), names["train"].stats.batches, evaluations.losses

    expected, _, losses = run("unbroken", 6)
    run("broken", 4)
    logits, read, later_losses = run("broken", 6)
    assert read == 2 * 2 + 1  # Tunix takes one more batch before it sees that it has finished.
    assert (logits == expected).all() and later_losses == losses[2:]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2

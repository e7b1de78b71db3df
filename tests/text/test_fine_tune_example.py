import math
import re

import pytest

from tests.test_examples import SMALL_LM, run


def test_the_demo_model_is_tuned_on_conversations_and_then_on_pairs(tmp_path):
    (tmp_path / "a.txt").write_text("user and assistant, just talking. " * 99)
    run("train_lm", *SMALL_LM, "--text", tmp_path / "a.txt", "--workdir", tmp_path / "base")
    shown = run("fine_tune", "--base", tmp_path / "base", "--workdir", tmp_path / "tuned", "--steps", 40).stdout
    tuning, dpo = (
        [float(loss) for loss in re.findall(rf"{name} step .* loss (.*)", shown)] for name in ("tuning", "DPO")
    )
    assert tuning[-1] < tuning[0] / 4
    assert dpo[0] == pytest.approx(math.log(2), abs=1e-3) and dpo[-1] < dpo[0] - 0.05

"""The labels and masks that lie beside a column of ids."""

import pickle

import datasets
import pytest

import jaxstream as js
from jaxstream.corpus.columns import assembly
from tests.rows.test_table_formats import write
from tests.support import command, restored, state_after

IDS = [[5, 6, 7, 0], [], [8, 9]]
LABELS = [[-100, 6, 7, 0], [], [8, 9]]


def table(path, rows=2, **columns):
    return write(path, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], rows)


def masks(corpus):
    return [corpus.loss_mask(number).astype(int).tolist() for number in range(len(corpus))]


@pytest.mark.usefixtures("either_gather")
@pytest.mark.parametrize(
    ("ending", "columns", "trained"),
    [
        (".parquet", {"labels": LABELS}, [0, 1, 1, 1]),
        (".arrow", {"completion_mask": [[0, 0, 1, 1], [], [1, 1]]}, [0, 0, 1, 1]),
        (".jsonl", {"assistant_masks": [[0, 1, 0, 1], [], [1, 1]], "labels": [3, 1, 2]}, [0, 1, 0, 1]),
        (".csv", {"attention_mask": [[1, 1, 1, 0], [], [1, 1]], "labels": LABELS}, [0, 1, 1, 0]),
    ],
)
def test_labels_and_loss_masks_are_used_unless_they_are_declined(
    tmp_path, monkeypatch, caplog, ending, columns, trained
):
    monkeypatch.setattr(assembly, "_CHECKED_AT_ONCE", 0 if "labels" in columns else 1 << 30)
    table(tmp_path / f"a{ending}", input_ids=IDS, **columns)
    table(tmp_path / f"b{ending}", input_ids=[[3]])
    corpus = js.open_tokens(tmp_path, column="input_ids")
    assert masks(corpus) == masks(pickle.loads(pickle.dumps(corpus))) == [trained, [], [1, 1], [1]]
    assert js.padded(corpus.select([0, 2]), 4).batch(2)[0]["weights"][:, :3].tolist() == [trained[1:], [1, 0, 0]]
    assert masks(js.open_tokens(tmp_path, column="input_ids", labels=False))[0] == [1, 1, 1, 1]
    assert not caplog.messages


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": IDS, "attention_mask": [[1] * len(ids) for ids in IDS]},
        {"labels": [0, 1, 0]},
        {"labels": ["a", "b", "c"]},
        {"labels": [[4, -100], [4], [8, 9]]},
        {"labels": [[-100, 1, 2, -100], [], [-100, 0]]},
        {"labels": [[6, 7, 0, -100], [], [9, -100]]},
    ],
    ids=["hides nothing", "classes", "names", "a translation", "tags", "the next ids"],
)
def test_columns_that_hide_nothing_of_these_ids_change_nothing(tmp_path, columns):
    path = table(tmp_path / "a.parquet", input_ids=IDS, **columns)
    corpus = js.open_tokens(path, column="input_ids")
    assert corpus.fingerprint == js.open_tokens(path, column="input_ids", labels=False).fingerprint
    assert len(js.bucketed(corpus, batch_size=2, eos_id=2, bos_id=1)) and masks(corpus) == [
        [1] * len(ids) for ids in IDS
    ]


def test_each_column_of_ids_has_its_own(tmp_path):
    hidden = [[0, 1]]
    ids = [[5, 6]]
    columns = {"input_ids": ids, "attention_mask": hidden, "target": ids, "chosen_input_ids": ids}
    path = table(tmp_path / "a.parquet", **columns, chosen_labels=[[5, -100]], a=[{"input_ids": [1], "labels": [-100]}])
    wanted = {"input_ids": hidden, "target": [[1, 1]], "chosen_input_ids": [[1, 0]], "a.input_ids": [[0]]}
    assert {name: masks(js.open_tokens(path, column=name)) for name in wanted} == wanted
    assert masks(js.open_tokens(path, column="target", labels="attention_mask")) == hidden


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[-100, 6, 7, 0], [], [8]], "row 2 .* has 2 ids and 1 labels"),
        ([[-100, 6, 7, 0], None, [8, 9]], "row 1 .* has a null"),
        ([[-100, 7, 0, -100], [], [9, -100]], "row 0 .* not shifted"),
    ],
)
def test_labels_that_nearly_line_up_are_an_error(tmp_path, rows, labels, message):
    path = table(tmp_path / "a.arrow", rows, input_ids=IDS, labels=labels)
    with pytest.raises(js.DataError, match=f"{message}.*labels=False"):
        js.open_tokens(path, column="input_ids")
    assert len(js.open_tokens(path, column="input_ids", labels=False)) == 3


def test_labels_must_line_up_in_every_file_or_in_none(tmp_path):
    table(tmp_path / "a.parquet", input_ids=IDS, labels=LABELS)
    table(tmp_path / "b.parquet", input_ids=[[1]], labels=[[2, 3]])
    with pytest.raises(js.DataError, match=r"'labels' does not line up with the ids in .*b\.parquet.*labels=False"):
        js.open_tokens(tmp_path, column="input_ids")


def test_a_data_sets_labels_count_unless_it_has_removed_them(tmp_path):
    memory = datasets.Dataset.from_dict({"input_ids": IDS, "labels": LABELS})
    memory.save_to_disk(tmp_path)
    for data in (memory, datasets.load_from_disk(tmp_path)):
        found, named = (js.open_tokens(data, column="input_ids", labels=labels) for labels in (None, "labels"))
        assert masks(found)[0] == [0, 1, 1, 1] and found.fingerprint == named.fingerprint
        assert masks(js.open_tokens(data.remove_columns("labels"), column="input_ids"))[0] == [1, 1, 1, 1]


def test_a_run_that_trained_on_every_token_goes_on_only_if_it_declines_the_labels(tmp_path):
    path = table(tmp_path / "a.parquet", input_ids=IDS, labels=LABELS)
    declined, found = (js.packed(js.open_tokens(path, column="input_ids", labels=n), 4).batch(1) for n in (False, None))
    with pytest.raises(ValueError, match="fingerprint"):
        restored(found, state_after(declined, 1))


def test_the_command_uses_labels_unless_they_are_declined(tmp_path):
    path = table(tmp_path / "a.parquet", input_ids=IDS, labels=LABELS)
    show = ("show", path, 0, "--column", "input_ids")
    assert "of which 3 are trained on" in command(*show).stdout
    assert "of which 3" not in command(*show, "--no-labels").stdout
    assert "only one of" in command(*show, "--no-labels", "--labels", "labels", code=2).output

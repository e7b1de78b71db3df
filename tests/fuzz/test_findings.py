"""A plain case of each kind of fault that the fuzzing has found."""

import asyncio
import gzip
import hashlib
import io
import json
import struct
import tarfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.fuzz.tokenizing import CONFIG, tokenizer_json
from tests.support import ROOT, command, numbers, one_device, refused, restored, state_after

GONE = object()
NOT_JSON = [b"{", b'{"a": "\xff"}', b"[" * 100_000, b"9" * 5000]


def edited(text, path, value):
    holder = saved = json.loads(text)
    for key in path[:-1]:
        holder = holder[key]
    if value is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return json.dumps(saved)


@pytest.fixture
def manifest(tmp_path):
    for file in (ROOT / "tests/golden/corpus-kept").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path / "manifest.json"


@pytest.mark.parametrize("text", NOT_JSON, ids=range(len(NOT_JSON)))
def test_what_is_not_json_is_named(manifest, tmp_path, text):
    async def load():
        with js.Loader(numbers(4).batch(1), one_device()) as loader:
            await (await loader.load(tmp_path))

    for name, read in [
        ("the saved sampler", lambda: js.Sampler.from_json(text)),
        ("the saved file list", lambda: js.FileList.from_json(text)),
        ("manifest.json", lambda: manifest.write_bytes(text) and js.open_tokens(tmp_path)),
        ("state.json", lambda: (tmp_path / "state.json").write_bytes(text) and asyncio.run(load())),
    ]:
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            read()


def test_bad_syntax_is_still_a_json_error():
    with pytest.raises(json.JSONDecodeError):
        js.Sampler.from_json("{")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["shards", 1, "files", "offsets"], GONE, r"shards\[1\]\.files\.offsets is missing, and must be an object"),
        (["shards", 0, "dtype"], "int8", 'dtype is \'int8\', and must be "uint8" or "uint16" or "uint32"'),
        (["shards", 0, "tokens"], True, "tokens is True, and must be an integer"),
        (["eos_id"], None, "eos_id is None"),
        (["prepared"], 5, "prepared is 5"),
        (["vocab_size"], "258", "vocab_size is '258'"),
        (["tokenizer_file"], "../other.tsv", "tokenizer_file is"),
        (["trained_tokens"], GONE, "trained_tokens is missing"),
        (["kept", "fields"], "id", "kept.fields is 'id'"),
        (["kept", "parts", 0, "files", "id"], GONE, r"parts\[0\]\.files\.id is missing"),
    ],
)
def test_a_manifests_wrong_value_is_named(manifest, path, value, message):
    manifest.write_text(edited(manifest.read_text(), path, value))
    with pytest.raises(js.DataError, match=rf"manifest\.json is damaged: .*{message}"):
        js.open_tokens(manifest.parent).kept["id"]


def test_a_corpus_whose_manifest_has_a_wrong_value_can_be_written_again(manifest):
    manifest.write_text(edited(manifest.read_text(), ["shards"], 5))
    assert js.write_tokens(manifest.parent, [[1, 2]])[0].tolist() == [1, 2]


@pytest.mark.parametrize("use", [lambda corpus: corpus[1], lambda corpus: js.packed(corpus, 4, block=2)])
def test_our_offsets_must_end_where_the_tokens_do(tmp_path, use):
    js.write_tokens(tmp_path, [[1, 2, 3], [4, 5, 6]])
    (offsets,), manifest = tmp_path.glob("*.offsets.npy"), tmp_path / "manifest.json"
    offsets.write_bytes(data := offsets.read_bytes()[:-8] + struct.pack("<q", 5))
    # As with a file of over 4 MiB, the checksum does not give the damage away.
    path = ["shards", 0, "files", "offsets", "sha256"]
    manifest.write_text(edited(manifest.read_text(), path, hashlib.sha256(data).hexdigest()))
    with pytest.raises(
        js.DataError, match=r"offsets\.npy is damaged: its documents end at token 5, and the shard has 6"
    ):
        use(js.open_tokens(tmp_path))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("names", "ab", "names is 'ab'"), ("root", None, "root is None"), ("classes", ["x", "x", "y"], "its classes")],
)
def test_a_file_lists_wrong_value_is_named(key, value, message):
    text = js.FileList("/data", ("x/a", "y/b")).labelled().to_json()
    with pytest.raises(ValueError, match=f"the saved file list is damaged: {message}"):
        js.FileList.from_json(edited(text, [key], value))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("source", GONE, "source is missing"),
        ("kind", {}, "kind is {}"),
        ("weights", [10**400], "refuses its arguments"),
    ],
)
def test_a_samplers_wrong_value_is_named(key, value, message):
    text = js.WeightedRandomSampler(3, weights=[1, 2]).to_json()
    with pytest.raises(ValueError, match=f"the saved sampler is damaged: .*{message}"):
        js.Sampler.from_json(edited(text, ["sampler", key], value))


def test_a_late_state_is_refused_plainly_by_batches_with_an_earlier_mask():
    batches = numbers(50).shuffle(0).repeat().batch(4)
    with pytest.raises(ValueError, match=r"cannot restore step 1000000000000, .*masked"):
        restored(batches.mask_documents([7], from_step=5), state_after(batches, 10**12))


def test_a_state_that_is_no_longer_json_is_damaged():
    batches = numbers(8).batch(4)
    with pytest.raises(ValueError, match="the state is damaged"):
        restored(batches, {**state_after(batches, 1), "definition": {"records": np.array([8])}})


def tar_of(*members):
    """Each member is its name, its kind and its bytes."""
    blocks = []
    for name, kind, data in members:
        member = tarfile.TarInfo(name)
        member.type, member.size = kind, len(data)
        blocks += [member.tobuf(), data, bytes(-len(data) % 512)]
    return b"".join(blocks) + bytes(1024)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("pax", b"x", b"11 size=-1\n"), ("a.txt", b"0", b"a")], "gives the size b'-1'"),
        ([("a.txt", b"0", b"a"), ("b.txt", b"L", b"b")], "has no member after it"),
        ([("long", b"L", b"a.txt"), ("a.txt", b"L", b"a"), ("b.txt", b"0", b"b")], "has no member after it"),
        ([("a.txt", b"g", b"text"), ("b.txt", b"0", b"b")], "a PAX header is malformed"),
        ([("a.txt", b"K", b"text"), ("b.txt", b"0", b"b")], "'b.txt' is a link"),
    ],
)
def test_a_tar_extension_that_cannot_apply_is_an_error(tmp_path, members, message):
    (tmp_path / "a.tar").write_bytes(tar_of(*members))
    with pytest.raises(js.DataError, match=message):
        js.records(tmp_path / "a.tar")


def test_no_kind_of_tar_member_is_dropped_silently(tmp_path):
    members = ("pax", b"X", b"17 path=long.txt\n"), ("short.txt", b"0", b"a"), ("b.txt", b"M", b"b")
    (tmp_path / "a.tar").write_bytes(tar_of(*members))
    with refused("skipped-files", "'b.txt'"):
        js.records(tmp_path / "a.tar")
    with js.allow("skipped-files"):
        assert [(row["__key__"], row["txt"]) for row in js.records(tmp_path / "a.tar")] == [("long", b"a")]


def test_a_damaged_parquet_footer_is_named(tmp_path):
    pq.write_table(pa.table({"n": [1]}), out := io.BytesIO())
    (tmp_path / "a.parquet").write_bytes(out.getvalue()[:-40] + b"\xff" * 32 + out.getvalue()[-8:])
    with pytest.raises(js.DataError, match=r"a\.parquet is not a whole Parquet file"):
        js.records(tmp_path / "a.parquet")


@pytest.mark.parametrize(("most", "message"), [(1, "its row groups have 77 rows"), (-1, "cannot read row group 0")])
def test_a_parquet_footer_must_count_the_rows_that_there_are(tmp_path, most, message):
    pq.write_table(pa.table({"n": [0] * 77}), out := io.BytesIO())
    # Thrift writes a count of 77 as these bytes. The first is the file's, and the others are the row group's.
    (tmp_path / "a.parquet").write_bytes(out.getvalue().replace(b"\x16\x9a\x01", b"\x16\x9c\x01", most))
    with pytest.raises(js.DataError, match=message):
        list(js.records(tmp_path / "a.parquet"))


def test_an_arrow_file_cannot_claim_ids_past_its_buffer(tmp_path):
    table = pa.table({"ids": pa.array([[5] * 77], pa.list_(pa.int32()))})
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    (tmp_path / "a.arrow").write_bytes(out.getvalue().replace(struct.pack("<i", 77), struct.pack("<i", 80)))
    with pytest.raises(js.DataError, match=r"cannot read .*a\.arrow"):
        js.open_tokens(tmp_path / "a.arrow", column="ids")


def test_a_state_json_of_another_shape_is_another_programs(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 2]]}), tmp_path / "a.parquet")
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": []}]}')
    assert js.open_tokens(tmp_path, column="ids")[0].tolist() == [1, 2]


def test_a_line_of_dolmas_spans_is_named(tmp_path):
    (tmp_path / "a.npy").write_bytes(bytes(8))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0,2\n2\n"))
    assert "line 2 starts '2'" in command("info", tmp_path / "a.npy", "--dtype", "uint16", code=1).output


def test_an_id_past_the_largest_names_its_line(tmp_path):
    (tmp_path / "a.tsv").write_text(f"a\t0\nb\t{2**26 + 1}\n")
    with pytest.raises(js.DataError, match=r"a\.tsv, line 2 gives 'b' the id 67108865"):
        js.Vocabulary.load(tmp_path / "a.tsv")


def test_a_vocabulary_whose_first_token_is_a_space_loads_again(tmp_path):
    (vocabulary := js.Vocabulary({"\u2028": 0, "a": 1})).save(tmp_path / "a.tsv")
    assert js.Vocabulary.load(tmp_path / "a.tsv") == vocabulary


def test_alignments_of_another_length_are_named(tmp_path):
    corpus = js.write_tokens(tmp_path / "corpus", [[5]] * 2, eos_id=2, bos_id=1)
    (tmp_path / "links").write_text("0-0\n" * 3)
    with pytest.raises(js.DataError, match=r"3 lines of alignments for 2 sentence pairs; .*links needs one"):
        js.bucketed(corpus, corpus, batch_size=1, alignments=tmp_path / "links")


def test_a_damaged_receipt_does_not_reach_the_manifest(tmp_path):
    def records(stop):
        yield from [{"text": "ten bytes."}] * 40
        if stop:
            raise KeyboardInterrupt

    options = {"shard_bytes": 100, "workers": 1, "progress": False}
    js.prepare(records(stop=False), tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        js.prepare(records(stop=True), tmp_path / "resumed", **options)
    receipt = next((tmp_path / "resumed").glob("*done-*"))
    assert b'"trained_tokens": ' in receipt.read_bytes()
    receipt.write_bytes(receipt.read_bytes().replace(b'"trained_tokens": ', b'"trained_tokens": 9'))
    js.prepare(records(stop=False), tmp_path / "resumed", **options)
    assert (tmp_path / "resumed/manifest.json").read_text() == (tmp_path / "whole/manifest.json").read_text()


def test_a_folder_in_memory_can_be_read(tmp_path):
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.bin", bytes([5, 6]))
    assert js.open_tokens(f"memory://{tmp_path}", dtype="uint8")[0].tolist() == [5, 6]


@pytest.mark.parametrize("cut", [True, False])
def test_a_damaged_array_record_file_is_named(tmp_path, cut):
    for name in "ab":
        writer = ArrayRecordWriter(str(tmp_path / f"{name}.array_record"), "group_size:1,uncompressed")
        writer.write(b"a record")
        writer.close()
    data = (tmp_path / "b.array_record").read_bytes()
    (tmp_path / "b.array_record").write_bytes(data[:1000] if cut else data.replace(b"a record", b"damaged!"))
    with pytest.raises(js.DataError, match=r"cannot read .*b\.array_record"):
        list(js.records(tmp_path))


def test_a_deeply_nested_value_can_be_read(tmp_path):
    (tmp_path / "a.json").write_text("[" + '{"x": ' * 701 + "0" + "}" * 701 + "]")
    assert str(js.records(tmp_path / "a.json")[0]["x"]).count("{") == 700


def test_a_conversation_that_is_nested_too_deeply_is_named(tmp_path):
    message = '{"role": "user", "content": "a", "x": ' + '{"x": ' * 1000 + "0" + "}" * 1001
    (tmp_path / "a.jsonl").write_text('{"messages": [' + message + "]}")
    options = {"messages_field": "messages", "chat_template": "{{ messages[0].content }}", "progress": False}
    with pytest.raises(js.DataError, match=r"a\.jsonl, line 1 .*nested too deeply"):
        js.prepare(tmp_path / "a.jsonl", tmp_path / "out", **options)


def test_a_stream_without_a_record_names_a_file(tmp_path):
    (tmp_path / "a.csv").write_text("text\n")
    with pytest.raises(js.DataError, match=r"no record to use in the files \(the last file read is .*a\.csv"):
        js.stream(tmp_path / "a.csv", seed=0, streams=1)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("tokenizer.json", ["model", "merges", 0], "a b c", "its model is malformed"),
        ("tokenizer.json", ["model", "continuing_subword_prefix"], "long", "tokenizer.json: "),
        ("tokenizer.json", ["added_tokens", 0, "content"], 5, "the added token 5, which is not text"),
        ("tokenizer_config.json", ["chat_template", 0, "name"], GONE, "neither a text nor texts with names"),
    ],
)
def test_a_tokenizers_wrong_value_is_named(tmp_path, name, path, value, message):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_json())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    (tmp_path / name).write_text(edited((tmp_path / name).read_text(), path, value))
    records = [{"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "cat"}]}]
    with pytest.raises(ValueError, match=f"the tokenizer .*{message}"):
        js.prepare(records, tmp_path / "out", tokenizer=tmp_path, messages_field="messages", progress=False)


def test_an_empty_special_token_is_passed_over(tmp_path):
    config = {**CONFIG, "added_tokens_decoder": {"13": {"content": "", "special": True}}}
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_json())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    corpus = js.prepare([{"text": "the cat"}], tmp_path / "out", tokenizer=tmp_path, progress=False)
    assert corpus[0].tolist() == [0, 12, 10, 1]

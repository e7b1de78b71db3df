"""The files that the campaign reads."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.faults.kinds.functions import series
from tests.rows.test_shards import write
from tests.sources.test_formats import WRITERS
from tests.support import documents


def write_data(folder):
    def made(name):
        (folder / name).mkdir()
        return folder / name

    web, chat = documents(300, 60, 1, eos=2), documents(300, 40, 2)
    js.write_tokens(folder / "web", web, eos_id=2, shard_tokens=2500)
    masks = [[token % 3 > 0 for token in document] for document in chat]
    js.write_tokens(folder / "chat", chat, eos_id=2, bos_id=1, loss_masks=masks, shard_tokens=2500)
    for name in ("megatron", "datatrove", "npy", "headerless", "dolma", "llm.c"):
        own = made(name)
        for part in range(2):
            WRITERS[name][0](own, part, web[part::2])
    for name in ("tar", "tfrecord", "jsonl"):
        own = made(name)
        for part in range(3):
            write(own / f"{part}.{name}", range(40 * part, 40 * part + 37))
    own = made("tar.gz")
    for shard in (folder / "tar").iterdir():
        (own / f"{shard.name}.gz").write_bytes(gzip.compress(shard.read_bytes()))
    for part in range(2):
        rows = (f"{record},{record / 4}\n" for record in range(30 * part, 30 * part + 30))
        (folder / f"csv/year={2020 + part}").mkdir(parents=True)
        (folder / f"csv/year={2020 + part}/a.csv").write_text("record,score\n" + "".join(rows))
    own = made("files")
    for number in range(21):
        (own / f"{number:02}.txt").write_text(f"<{number}>")

    own = made("raw")
    for part in range(4):
        records = [{"text": " ".join(map(str, ids)), "score": len(ids) % 5} for ids in web[part::4]]
        (own / f"{part}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        (own / f"{part}.jsonl.gz").write_bytes(gzip.compress((own / f"{part}.jsonl").read_bytes()))
        (own / f"{part}.txt").write_text("".join(record["text"] + "\n" for record in records))
        pq.write_table(pa.Table.from_pylist(records), own / f"{part}.parquet", row_group_size=10)

    ids = pa.table({"ids": chat, "labels": [[token if token % 3 else -100 for token in row] for row in chat]})
    pq.write_table(ids, folder / "ids.parquet", row_group_size=64)
    (folder / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ids.to_pylist()))
    with pa.ipc.new_stream(folder / "ids.arrow", ids.schema) as out:
        out.write_table(ids, 64)
    pq.write_table(pa.table(series()), folder / "series.parquet", row_group_size=32)
    store = zarr.create_group(folder / "series.zarr")
    for name, values in series().items():
        store.create_array(name, data=values, chunks=(16,))
    lines = (json.dumps({"record": i, "frames": i * i % 23, "letters": i * 5 % 9}) for i in range(100))
    (folder / "clips.jsonl").write_text("\n".join(lines))
    writer = ArrayRecordWriter(str(folder / "a.array_record"), "group_size:1")
    for number in range(50):
        writer.write(f"<{number}>".encode())
    writer.close()

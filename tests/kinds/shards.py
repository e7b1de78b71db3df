"""Records from tar shards, TFRecord, JSON Lines and whole files."""

import jaxstream as js
from tests.kinds import kind
from tests.rows.test_shards import number_of, write


def shards(folder, format):
    for shard, numbers in enumerate((range(9), range(9, 22))):
        write(folder / f"{shard}.{format}", numbers)
    return js.records(folder)


@kind
def tar_shards(folder):
    return shards(folder, "tar").shuffle_blocks(1, streams=4, block=3).map(number_of).repeat().batch(4)


@kind
def tfrecords(folder):
    return shards(folder, "tfrecord").shuffle(1).map(number_of).batch(4)


@kind
def json_lines(folder):
    (folder / "a.jsonl").write_text("".join(f'{{"x": {i}, "text": "t{i}"}}\n' + "\n" * (i % 2) for i in range(22)))
    return js.records(folder).shuffle(1).repeat(2).batch(4)


@kind
def whole_files(folder):
    for number in range(14):
        (folder / f"{number:02}.txt").write_text(f"<{number}>")
    return js.records(js.FileList.find(folder), read=True).shuffle(1).map(number_of).batch(4)

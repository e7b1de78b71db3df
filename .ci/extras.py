"""A quick test of the core and of each extra, for `lowest.py`. Each runs in an empty folder.

Usage: python .ci/extras.py EXTRA
"""

import faulthandler
import json
import os
import runpy
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import jaxstream as js
from jaxstream.cli import main
from tests.storage.servers import Hub, Server, answer, s3_options

ROOT = Path(__file__).absolute().parent.parent
DOCUMENTS = [[number + 3] * (5 + number % 7) for number in range(40)]
TEXTS = ["a b", "b a a"]
QUIETLY = {"workers": 1, "progress": False}


def command(*arguments):
    main(list(arguments), standalone_mode=False)


def texts(corpus):
    """Returns the documents of a corpus of bytes, less their end tokens."""
    return [bytes(document[:-1].tolist()).decode() for document in corpus]


def check_core():
    import grain
    import jax

    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    command("prepare", "a.jsonl", "-o", "texts", "--workers", "1")
    assert texts(js.open_tokens("texts")) == TEXTS
    corpus = js.write_tokens("tokens", DOCUMENTS, eos_id=2)
    sources = {"a": js.windows(corpus, 16).shuffle(0).repeat(), "b": js.packed(corpus, 16).repeat()}
    rows = js.mix(sources, {"a": 1, "b": 1}, seed=0)
    batches = rows.map(lambda row: {"inputs": row["inputs"] + 1}).batch(4)
    with js.Loader(batches, workers=1) as loader:
        assert isinstance(next(loader)["inputs"], jax.Array) and isinstance(loader, grain.DatasetIterator)
        state = json.loads(json.dumps(loader.get_state()))
    with js.Loader(batches) as loader:
        loader.set_state(state)
        assert np.array_equal(next(loader)["inputs"], batches[1]["inputs"])
    with socket.socket() as holder:  # While it holds the port, the kernel offers that to nobody else.
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        hosts = [subprocess.Popen([sys.executable, __file__, "host", address, number]) for number in "01"]
        try:
            assert [host.wait(120) for host in hosts] == [0, 0]
        finally:
            for host in hosts:
                host.kill()


def check_host(address, number):
    """Runs as one of two hosts, which meet through our one private import from JAX."""
    import jax

    from jaxstream.loader import coordination

    coordination.PATIENCE = 60.0  # On a busy machine, a host must not go on unchecked.
    jax.distributed.initialize(
        address, 2, int(number), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rows = js.records({"x": np.arange(40)})
    with js.Loader(rows.shuffle(0).batch(4)) as loader:
        assert next(loader)["x"].shape == (4,)
    # A loader takes a failure of the service for no verdict yet, so this asks for the verdict itself.
    meeting = coordination.Meeting("lowest", 0, 2, punctual=False)
    meeting.vote(None)
    assert meeting.verdict(time.monotonic() + 60) is None and meeting.first("verdict", "absent") == "null"
    refusal = ""
    with js.Loader(rows.shuffle(int(number)).batch(4)) as loader:
        try:
            next(loader)
        except ValueError as error:
            refusal = str(error)
    assert "hosts-differ" in refusal


def check_fast():
    from jaxstream.gather import compiling

    os.environ["JAXSTREAM_KERNEL"] = "1"
    batches = js.packed(js.write_tokens("tokens", DOCUMENTS, eos_id=2), 16).batch(4)
    compiled = batches[1]
    assert compiling.kernel is not None  # If Numba fails, NumPy takes over.
    os.environ["JAXSTREAM_KERNEL"] = "0"
    assert all(np.array_equal(compiled[name], array) for name, array in batches[1].items())


def check_tokenizers():
    files = {"tokenizer_config.json": b'{"eos_token": "</s>"}'}

    def resolve(request, _):
        name = request.path.rpartition("/")[2]
        if name in files:
            return answer(200, files[name], ETag=f'"{name}"', X_Repo_Commit="0" * 40)
        return answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit="0" * 40)

    with Server(".") as hub:
        hub.around = resolve
        os.environ["HF_ENDPOINT"] = hub.url
        from tokenizers import Tokenizer, models, pre_tokenizers

        tokenizer = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "a": 2, "b": 3}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.add_special_tokens(["</s>"])
        files["tokenizer.json"] = tokenizer.to_str().encode()
        Path("a.txt").write_text("\n".join(TEXTS))
        corpus = js.prepare("a.txt", "corpus", tokenizer="org/model", **QUIETLY)
    assert [document.tolist() for document in corpus] == [[2, 3, 1], [3, 2, 2, 1]]


def check_chat():
    messages = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "Two."}]
    Path("a.jsonl").write_text(json.dumps({"messages": messages}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    corpus = js.prepare("a.jsonl", "corpus", messages_field="messages", chat_template=template, **QUIETLY)
    row = js.padded(corpus, 64)[0]
    assert bytes(row["targets"][row["weights"] > 0][:-1].tolist()).endswith(b"Two.")


def reads_back(url, server, options):
    """Reads a corpus of `DOCUMENTS` through an outage, and lists its folder."""
    store = js.Store(options=options)
    faults = ["reset"] + [503] * 6
    server.fault = lambda path: faults.pop() if faults else None
    assert [document.tolist() for document in js.open_tokens(url, store=store)] == DOCUMENTS and not faults
    assert len(js.FileList.find(f"{url}/*.npy", store=store)) == 2


def writes_and_reads(url, server, options):
    """Returns the requests that wrote a corpus, and then one in its place."""
    for documents in ([[1]], DOCUMENTS):
        js.write_tokens(url, documents, store=js.Store(options=options))
    writes = [(path, headers) for method, path, headers in server.log if method in ("PUT", "POST")]
    reads_back(url, server, options)
    return writes


def check_remote():
    js.write_tokens("corpus", DOCUMENTS)
    with Server(".") as web, Server(web.server_port) as proxy:
        os.environ.update(http_proxy=proxy.url, no_proxy="")
        reads_back(f"{web.url}/corpus", web, {})
    assert proxy.log


def check_s3():
    import s3fs

    os.environ["AWS_SESSION_TOKEN"] = "ambient"
    with Server(int(os.environ["S3_PORT"])) as server:
        options = s3_options(server.url)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="lowest")
        writes = writes_and_reads("s3://lowest/corpus", server, options)
    first, second = [headers for path, headers in writes if path.endswith("/manifest.json")]
    assert first["If-None-Match"] and second["If-Match"]
    assert any("botocore" not in headers["User-Agent"] for _, _, headers in server.log)
    assert not any(headers["X-Amz-Security-Token"] for _, _, headers in server.log)


def check_gcs():
    import gcsfs

    with Server(int(os.environ["GCS_PORT"])) as server:
        options = {"token": "anon", "endpoint_url": server.url, "project": "p"}
        gcsfs.GCSFileSystem(**options).mkdir("lowest")
        writes = writes_and_reads("gs://lowest/corpus", server, options)
    assert sum("ifGenerationMatch" in path for path, _ in writes) == 2


def check_hf():
    js.write_tokens("corpus", DOCUMENTS)
    with Server(Hub()) as hub, Server(".") as target:
        hub.source.push({f"corpus/{path.name}": path.read_bytes() for path in Path("corpus").iterdir()})
        hub.source.token = "dummy"

        def redirect(request, status, *_):
            if "/resolve/" in request.path and status < 300:
                return answer(302, Location=f"{target.url}/corpus/{request.path.rpartition('/')[2]}")
            return None

        hub.edit = redirect
        reads_back("hf://datasets/org/data/corpus", target, {"endpoint": hub.url, "token": "dummy"})
    assert not any(headers["Authorization"] for _, _, headers in target.log)


def check_parquet():
    import pyarrow.json
    import pyarrow.parquet

    # Arrow's own reader makes the table, because its constructors may look for pandas.
    records = [{"text": text, "x": 0.5, "ids": [1, 2], "meta": {"n": 7}} for text in TEXTS]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.json.read_json("a.jsonl"), "a.parquet", row_group_size=1)
    batch = js.records("a.parquet").shuffle_blocks(0, streams=2).batch(2)[0]
    assert sorted(batch["text"]) == TEXTS and batch["x"].tolist() == [0.5] * 2 and batch["ids"].tolist() == [[1, 2]] * 2
    assert texts(js.prepare("a.parquet", "corpus", **QUIETLY)) == TEXTS
    assert [document.tolist() for document in js.open_tokens("a.parquet", column="ids")] == [[1, 2]] * 2


def check_hdf5():
    import h5py

    values = np.arange(24).reshape(12, 2)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(4, 2), compression="gzip")
        file["y"] = values
    batch = js.records(h5py.File("a.h5")).batch(6)[1]
    assert batch["x"].tolist() == batch["y"].tolist() == values[6:].tolist()


def check_tfrecord():
    import google_crc32c

    def sealed(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    Path("a.tfrecord").write_bytes(sealed(struct.pack("<Q", 3)) + sealed(b"one"))
    assert js.records("a.tfrecord")[0]["data"] == b"one"


def check_zstd():
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    Path("a.txt.zst").write_bytes(zstd.compress("\n".join(TEXTS).encode()))
    assert texts(js.prepare("a.txt.zst", "corpus", **QUIETLY)) == TEXTS


def check_dask():
    from distributed import LocalCluster

    Path("a.txt").write_text("\n".join(TEXTS))
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        command("prepare", "a.txt", "-o", "corpus", "--dask", cluster.scheduler_address)
    assert texts(js.open_tokens("corpus")) == TEXTS


def check_plot():
    js.write_tokens("tokens", DOCUMENTS)
    lines = [
        "import jaxstream as js",
        "rows = js.windows(js.open_tokens('tokens'), 8)",
        "sources = {'a': rows.shuffle(0).repeat(), 'b': rows.shuffle(1).repeat()}",
        "batches = js.mix(sources, {'a': 1, 'b': 1}, seed=0).batch(4)",
    ]
    Path("run.py").write_text("\n".join(lines))
    command("plan", "run:batches", "--steps", "100", "--plot", "plan.png")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def check_examples():
    from orbax.checkpoint import v1 as ocp

    sys.path.insert(0, str(ROOT / "examples"))  # They import one another.
    for name in ("fine_tune", "train_classifier", "train_from_raw", "train_lm"):
        runpy.run_path(f"{ROOT}/examples/{name}.py")  # It only imports, and defines its functions.
    sys.argv[1:] = [str(ROOT / "README.md")]
    assert runpy.run_path(str(ROOT / "examples/quickstart.py"))["loader"].step == 60
    batches = js.records({"x": np.arange(8)}).batch(4)
    with js.Loader(batches, start_step=1) as loader:
        ocp.save_checkpointables(os.path.abspath("saved"), {"model": {"w": np.ones(2)}, "data": loader})
    with js.Loader(batches) as loader:
        ocp.load_checkpointables(os.path.abspath("saved"), {"data": loader})
        assert loader.step == 1


if __name__ == "__main__":
    faulthandler.dump_traceback_later(150, exit=True)  # A hang fails, and shows where it was.
    globals()[f"check_{sys.argv[1]}"](*sys.argv[2:])

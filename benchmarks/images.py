"""JPEGs of ImageNet's size, decoded and cropped to 224: from tar shards, beside the peers, and from a slow store.

Every contender uses the same decoder, which is the fastest of several on this machine.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

import jaxstream as js
from benchmarks.harness import Result, Stream, compare, seconds, take_turns
from benchmarks.slowstore import SlowStore

BATCH, SHARDS, PER_SHARD, DISTINCT = 64, 12, 256, 64
CORES = os.cpu_count() or 1
DECODERS: dict[str, Callable[[bytes], np.ndarray]] = {
    "Pillow": lambda jpeg: np.asarray(Image.open(io.BytesIO(jpeg))),
    "OpenCV": lambda jpeg: cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB),
    "imagecodecs": imagecodecs.jpeg8_decode,
    "simplejpeg": simplejpeg.decode_jpeg,
    "simplejpeg, fast settings": partial(simplejpeg.decode_jpeg, fastdct=True, fastupsample=True),
}


def _photo(rng: np.random.Generator) -> bytes:
    """500 x 375 and about 120 kB, much as ImageNet's are, with detail at every scale."""
    pixels = np.zeros((375, 500, 3))
    for scale, strength in ((64, 45), (16, 25), (4, 16), (1, 11)):
        noise = rng.normal(0, strength, (-(-375 // scale), -(-500 // scale), 3)) + 128
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((500, 375), Image.Resampling.BICUBIC)
        pixels += np.asarray(layer) - 128.0
    Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=95)
    return out.getvalue()


def written(folder: Path) -> Path:
    """The same records as tar shards, as ArrayRecord files and as loose files."""
    import webdataset
    from array_record.python.array_record_module import ArrayRecordWriter

    if not ((place := folder / "images") / "done").exists():
        (place / "loose").mkdir(parents=True, exist_ok=True)
        photos = [_photo(np.random.default_rng(seed)) for seed in range(DISTINCT)]
        for shard in range(SHARDS):
            records = ArrayRecordWriter(str(place / f"{shard:02}.array_record"), "group_size:1,uncompressed")
            with webdataset.TarWriter(str(place / f"{shard:02}.tar")) as tar, contextlib.closing(records):
                for number in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
                    tar.write({"__key__": f"{number:06}", "jpg": (photo := photos[number % DISTINCT]), "cls": number})
                    records.write(number.to_bytes(4) + photo)
                    (place / f"loose/{number:06}.jpg").write_bytes(photo)
        (place / "done").touch()
    return place


def _photos(place: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted((place / "loose").iterdir())[:DISTINCT]]


@cache
def _decoder_times(place: Path) -> dict[str, float]:
    """Returns each decoder's least seconds for one image."""
    photos = _photos(place)

    def time_of(name: str) -> float:
        return seconds(lambda: [DECODERS[name](photo).shape for photo in photos]) / len(photos)

    samples = take_turns({name: partial(time_of, name) for name in DECODERS}, 5)
    return {name: min(times) for name, times in samples.items()}


def fastest_decoder(place: Path) -> str:
    times = _decoder_times(place)
    return min(times, key=times.__getitem__)


def example(decoder: str, jpeg: bytes, label: int) -> dict[str, Any]:
    """Every contender does just this. The label stands in for a generator, since theirs differ."""
    left = label * 37 % 276
    top = label * 17 % 151
    return {"image": DECODERS[decoder](jpeg)[top : top + 224, left : left + 224].copy(), "label": label}


def from_tar(decoder: str, record: dict[str, Any]) -> dict[str, Any]:
    return example(decoder, record["jpg"], int(record["cls"]))


def from_array_record(decoder: str, record: bytes) -> dict[str, Any]:
    return example(decoder, record[4:], int.from_bytes(record[:4]))


def from_file(decoder: str, record: dict[str, Any]) -> dict[str, Any]:
    return example(decoder, record["data"], int(record["path"][-10:-4]))


def images_a_second(stream: Stream, steps: int = 24, warm_up: int = 12, batch: int = BATCH) -> float:
    """The counts are multiples of the usual numbers of workers, whose batches come in bursts."""
    iterator = stream()
    for _ in islice(iterator, warm_up):
        pass
    began = time.perf_counter()
    count = sum(batch for _ in islice(iterator, steps))
    elapsed = time.perf_counter() - began
    getattr(iterator, "close", lambda: None)()
    del iterator
    gc.collect()
    return count / elapsed


def fastest(name: str, settings: Mapping[str, Stream]) -> dict[str, Callable[[], float]]:
    setting = max(settings, key=lambda setting: images_a_second(settings[setting]))
    return {f"{name} ({setting})": partial(images_a_second, settings[setting])}


def _loader(rows: js.Rows, batch: int = BATCH, **options: int) -> js.Loader:
    return js.Loader(rows.repeat().batch(batch), **options)


def our_settings(place: Path) -> dict[str, Stream]:
    rows = js.records(place / "*.tar").shuffle(0).map(partial(from_tar, fastest_decoder(place)))
    choices = (("threads", CORES), ("threads", 2 * CORES), ("workers", CORES))
    return {f"{count} {kind}": partial(_loader, rows, **{kind: count}) for kind, count in choices}


def _processes() -> Any:
    """Forked from a server, since this process has JAX's threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "webdataset", __name__])
    return context


def webdataset_settings(place: Path) -> dict[str, Stream]:
    import webdataset
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")

    def stream(workers: int) -> Iterator[Any]:
        shards = webdataset.WebDataset(sorted(map(str, place.glob("*.tar"))), shardshuffle=SHARDS, seed=0)
        # A buffer that is still filling reads more than it gives, so this one is small enough to fill at once.
        dataset = shards.shuffle(100).map(partial(from_tar, fastest_decoder(place))).repeat()
        return iter(DataLoader(dataset, BATCH, num_workers=workers, multiprocessing_context=_processes()))

    return {f"{workers} workers": partial(stream, workers) for workers in (CORES, CORES + 1, 2 * CORES)}


def grain_settings(place: Path) -> dict[str, Stream]:
    import grain

    def stream(threads: int, workers: int) -> Iterator[Any]:
        source = grain.sources.ArrayRecordDataSource(sorted(map(str, place.glob("*.array_record"))))
        rows = (
            grain.MapDataset.source(source).shuffle(0).repeat().map(partial(from_array_record, fastest_decoder(place)))
        )
        batches = rows.to_iter_dataset(grain.ReadOptions(threads, BATCH * bool(threads))).batch(BATCH)
        return iter(batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches)

    choices = ((CORES, 0), (2 * CORES, 0), (16, 0), (0, CORES))
    return {f"{threads} threads, {workers} workers": partial(stream, threads, workers) for threads, workers in choices}


def _decoding(place: Path, decoder: str) -> float:
    photos = _photos(place)
    batches = ([example(decoder, photo, number) for number, photo in enumerate(photos)] for _ in range(10**6))
    return images_a_second(lambda: batches, 12, 2, DISTINCT)


def decoding_alone(place: Path) -> float:
    """A process for each core, with the JPEGs in memory, and the results neither stacked nor sent anywhere."""
    with _processes().Pool(CORES) as pool:
        return sum(pool.starmap(_decoding, [(place, fastest_decoder(place))] * CORES, 1))


def images(folder: Path, rounds: int) -> Iterator[Result]:
    place = written(folder)
    times = "; ".join(f"{name}: {time * 1e3:.2f} ms" for name, time in _decoder_times(place).items())
    yield Result("the fastest decoder", fastest_decoder(place), times)
    peers = fastest("PyTorch with webdataset", webdataset_settings(place)) | fastest("Grain", grain_settings(place))
    ((setting, ours),) = fastest("local tar shards", our_settings(place)).items()
    samples = take_turns({"ours": ours, **peers, "decoding alone": partial(decoding_alone, place)}, min(rounds, 5))
    for other, target in {**dict.fromkeys(peers, ">= 1.1"), "decoding alone": ">= 0.85"}.items():
        yield compare(f"JPEGs from {setting}", samples, "ours", other, "k images/s", 1e-3, target)


def remote_images(folder: Path, rounds: int) -> Iterator[Result]:
    place, unit = written(folder), ("k images/s", 1e-3)
    with SlowStore(folder) as server:

        def shards(root: str) -> Stream:
            rows = js.records(f"{root}/{{00..{SHARDS - 1}}}.tar", store=js.Store(options=server.options(root)))
            decoded = rows.shuffle_blocks(0, streams=BATCH).map(partial(from_tar, fastest_decoder(place)))
            return partial(_loader, decoded, threads=CORES)

        def loose(batch: int, **options: Any) -> Stream:
            store = js.Store(options=server.options("s3://images"), **options)
            rows = js.records("s3://images/loose", read=True, store=store)
            decoded = rows.shuffle(0).map(partial(from_file, fastest_decoder(place)))
            return partial(_loader, decoded, batch, threads=CORES)

        runs = {
            "store": partial(images_a_second, shards("s3://images")),
            "local": partial(images_a_second, shards(str(place))),
            "loose": partial(images_a_second, loose(BATCH)),
            "one request at a time": partial(images_a_second, loose(16, concurrency=1), 2, 1, 16),
        }
        samples = take_turns(runs, min(rounds, 5))
    yield compare("JPEGs from tar shards in a store, block shuffle", samples, "store", "local", *unit, ">= 0.8")
    yield compare("JPEGs from loose files in a store", samples, "loose", "one request at a time", *unit, ">= 20")

"""One pass over files that have no index of their own: several at a time, with a progress bar, and kept."""

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from jaxstream.order.arrays import digest
from jaxstream.storage import job
from jaxstream.storage.files import File
from jaxstream.storage.pool import Pool

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[int], None]
"""Is told how many of a file's bytes are done."""


def unwatched(done: int) -> None:
    """Stands in for a `Progress`. It shows nothing, but still stops the work when the job is cancelled."""
    job.current.get().check()


def key_of(file: File) -> str:
    """Names the file as it is now. A store's version can be trusted alone; a time of change can be set back."""
    return digest(f"{file.url} {file.size} {file.version}", "" if file.remote and file.version else file.sample(2))


def scan_each(scan: Callable[[T, Progress], R], items: Sequence[T], sizes: Sequence[int], remote: bool) -> list[R]:
    """Returns `scan` of each item. The bar shows once that has taken a second, and a failure stops the other scans."""
    from tqdm import tqdm

    lock = threading.Lock()
    pool = Pool(16 if remote else min(os.cpu_count() or 1, 8))
    work = job.Job()

    def watched(item: T, size: int) -> R:
        shown = 0

        def progress(done: int) -> None:
            nonlocal shown
            work.check()
            with lock:
                bar.update(done - shown)
            shown = done

        result = scan(item, progress)
        progress(size)
        return result

    def submit() -> list[Any]:
        job.current.set(work)
        return [pool.submit(partial(watched, *pair), "an index") for pair in zip(items, sizes, strict=True)]

    with tqdm(desc="indexing", total=sum(sizes), unit="B", unit_scale=True, delay=1, mininterval=0.5) as bar:
        try:
            return [task.result() for task in contextvars.copy_context().run(submit)]
        finally:
            work.cancelled.set()

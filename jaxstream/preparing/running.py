"""Runs `prepare`'s tasks: here, on all cores, or on a cluster."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from itertools import islice

from jaxstream.preparing.tasks import Preparation, Receipt, run_packed
from jaxstream.processes import Processes
from jaxstream.sources.text.inputs import Extent
from jaxstream.storage.listing import is_remote
from jaxstream.storage.pool import each

_IN_FLIGHT = 512


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(
    preparation: Preparation, tasks: list[list[Extent]], workers: int, executor: Executor | None, progress: bool
) -> list[Receipt]:
    """The receipt of each task. Those that an earlier run finished are not run again."""
    from tqdm import tqdm

    names = set(preparation.folder.names())
    earlier = each(
        lambda task: preparation.receipt(task, names), range(len(tasks)), concurrent=is_remote(preparation.folder.url)
    )
    receipts = {task: receipt for task, receipt in enumerate(earlier) if receipt is not None}
    todo = {task: extents for task, extents in enumerate(tasks) if task not in receipts}
    sizes = [sum(extent.size for extent in extents) for extents in tasks]
    done = sum(sizes[task] for task in receipts)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=sum(sizes), initial=done, unit="B", unit_scale=True, disable=not progress))

        def tick(task: int, size: int) -> None:
            bar.update(min(size, done + sizes[task] - bar.n))

        own = executor is None and min(workers, len(todo)) > 1
        if own:
            executor = stack.enter_context(Processes(min(workers, len(todo))))
        finished = (
            ((task, preparation.run(task, extents, partial(tick, task))) for task, extents in todo.items())
            if executor is None
            else _farmed_out(executor.submit, _packed(preparation), todo, own and len(todo) >= workers)
        )
        for task, receipt in finished:
            receipts[task] = receipt
            done += sizes[task]
            bar.update(done - bar.n)
    return [receipts[task] for task in range(len(tasks))]


def _packed(preparation: Preparation) -> bytes:
    try:
        return preparation.packed()
    except Exception as error:
        raise ValueError(f"the tokenizer cannot be sent to other processes ({error}); pass workers=1") from error


def _farmed_out(
    submit: Callable[..., Future], preparation: bytes, todo: dict[int, list[Extent]], one_thread: bool
) -> Iterator[tuple[int, Receipt]]:
    waiting = iter(todo.items())
    running: dict[Future, int] = {}
    try:
        while True:
            for task, extents in islice(waiting, _IN_FLIGHT - len(running)):
                running[submit(run_packed, preparation, task, extents, one_thread)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()

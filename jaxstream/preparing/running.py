"""Runs `prepare`'s tasks: here, on all cores, or on a cluster."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from itertools import chain, islice

from jaxstream.preparing.inputs import Inputs
from jaxstream.preparing.sending import packed, run_packed
from jaxstream.preparing.tasks import Preparation, Receipt, Task
from jaxstream.processes import Processes


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(
    preparation: Preparation, inputs: Inputs, workers: int, executor: Executor | None, progress: bool
) -> list[Receipt]:
    """Returns the receipt of each task. Those that an earlier run finished are not run again."""
    from tqdm import tqdm

    earlier = preparation.earlier_receipts()
    receipts: dict[int, Receipt] = {}
    done = 0  # The finished tasks have so many bytes.

    def finish(task: Task, receipt: Receipt) -> None:
        nonlocal done
        receipts[task.number] = receipt
        done += task.size
        bar.update(done - bar.n)

    def unfinished() -> Iterator[Task]:
        for task in inputs.tasks():
            receipt = earlier.get(preparation.receipt_name(task))
            if receipt is None:
                yield task
            else:
                finish(task, receipt)

    def run_here(task: Task) -> Receipt:
        return preparation.run(task, lambda size: bar.update(min(size, done + task.size - bar.n)))

    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=inputs.size, unit="B", unit_scale=True, disable=not progress))
        tasks = unfinished()
        one_thread = False
        if executor is None:
            first = list(islice(tasks, workers))
            tasks = chain(first, tasks)
            if len(first) > 1:
                executor = stack.enter_context(Processes(len(first)))
                one_thread = len(first) == workers
        if executor is None:
            for task in tasks:
                finish(task, run_here(task))
        else:
            results = _farmed_out(executor, packed(preparation), tasks, inputs.tasks_at_once(workers), one_thread)
            for task, receipt in results:
                finish(task, receipt)
    return [receipts[number] for number in range(len(receipts))]


def _farmed_out(
    executor: Executor, preparation: bytes, tasks: Iterator[Task], at_once: int, one_thread: bool
) -> Iterator[tuple[Task, Receipt]]:
    running: dict[Future, Task] = {}
    try:
        while True:
            for task in islice(tasks, at_once - len(running)):
                running[executor.submit(run_packed, preparation, task, one_thread)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()

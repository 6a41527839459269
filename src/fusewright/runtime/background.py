"""Work on other threads. `ThreadPoolExecutor` refuses it once the main thread has ended, though others may go on."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def started(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[list[Future[Result]]]:
    """The result for each item. Leaving the block drops those that have not begun, and waits for the others."""
    tasks = [(item, Future[Result]()) for item in items]
    unclaimed = iter(tasks)

    def work() -> None:
        for item, future in unclaimed:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    workers: list[threading.Thread] = []
    try:
        for _ in range(min(threads, len(tasks))):
            (worker := threading.Thread(target=work)).start()
            workers.append(worker)
        yield [future for _, future in tasks]
    finally:
        for _, future in tasks:
            future.cancel()
        for worker in workers:
            worker.join()

"""Process cases on a small thread pool."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .errors import InputError

T = TypeVar("T")
R = TypeVar("R")


def thread_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map ``function`` over ``items`` in order. At most four threads run, because each may hold a whole scan."""
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def map_collecting_errors(function: Callable[[T], R], items: Iterable[T], errors: list[str]) -> list[R]:
    """Return the results of ``function``. An item that raises ``InputError`` appends its message to ``errors``."""

    def call_safely(item: T) -> R | InputError:
        try:
            return function(item)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the arrays

    results = list(thread_map(call_safely, items))
    errors += [str(result) for result in results if isinstance(result, InputError)]
    return [result for result in results if not isinstance(result, InputError)]

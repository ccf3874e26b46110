"""Log messages and progress bars. Both go to standard error; standard output is for results."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

logger = logging.getLogger("bnc")
_PROGRESS_LINE = "{desc}: {n}/{total}, {rate_fmt}, {remaining} left\n"


@contextmanager
def track_progress(description: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a progress bar, which appears after one second.

    The bar's clock starts at the first call, so that setup time does not distort the rate.
    """
    from tqdm import tqdm

    is_terminal = sys.stderr.isatty()

    @cache
    def get_bar() -> tqdm:
        bar = tqdm(
            desc=description,
            total=total,
            unit=f" {unit}",
            delay=1,
            miniters=1,  # Otherwise a burst of cache hits stalls the bar during later misses.
            mininterval=0.2 if is_terminal else 15,
            bar_format=None if is_terminal else _PROGRESS_LINE,
            disable=not logger.isEnabledFor(logging.INFO),
        )
        return stack.enter_context(bar)

    with ExitStack() as stack:
        yield lambda count: get_bar().update(count)


@contextmanager
def silence_logger() -> Iterator[None]:
    """Suppress bnc's own progress bars and messages below the level ERROR."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Suppress all warnings, and all log records below ERROR, then restore the caller's setup."""
    level, handlers = logging.root.manager.disable, list(logging.root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers  # Even a suppressed `logging.warning` installs one.


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, truncated for use in a `BncError`."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]

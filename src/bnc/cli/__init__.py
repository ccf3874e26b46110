"""The `bnc` command's process: signals, standard streams and exit statuses.

This module imports almost nothing until `main` has installed its signal handlers, and each
subcommand imports what it needs when it runs, so that help is quick.
"""

import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bnc.errors import BncError

_OUT_OF_MEMORY = (
    "ran out of memory: free some, or use fewer images or classes, or a smaller backbone"
)


def main() -> None:
    """Run the command. SIGINT and SIGTERM unwind the stack, which removes unfinished output."""
    received: list[int] = []

    def raise_interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    handled = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    status = 1
    try:
        for number in handled:
            signal.signal(number, raise_interrupt)
        status = run()
    except BaseException:  # An interrupted import can raise an error of any type.
        if not received:
            raise
    finally:
        for number in handled:  # A further signal during shutdown must print nothing either.
            signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + received[0] if received and status else status)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return the exit status that docs/commands.md lists."""
    import typer

    from bnc._utils.logging import logger
    from bnc._utils.runtime import is_out_of_memory
    from bnc.cli.app import build_program

    with _configure_streams(logger), warnings.catch_warnings():
        # Pillow warns of images that are well within our own limit.
        warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
        try:
            status = build_program().main(
                arguments,
                "bnc",
                standalone_mode=False,
                windows_expand_args=False,  # It would expand the pattern of `--exclude`.
            )
            sys.stdout.flush()
            return status or 0
        except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
            return 1
        except typer.TyperException as error:
            context = getattr(error, "ctx", None)
            command = context.command_path if context else "bnc"
            message = f"{error.format_message()} (see `{command} --help`)"
        except Exception as error:
            if is_out_of_memory(error):
                message = _OUT_OF_MEMORY
            elif isinstance(error, BncError):
                message = str(error)
            elif isinstance(error, OSError):
                prefix = f"{os.fsdecode(error.filename)}: " if error.filename else ""
                message = f"{prefix}{error.strerror or error}"
            else:
                raise
        logger.error("%s", message)  # Outside `except`, the traceback has released its arrays.
        return 2


def escape_text(value: object) -> str:
    """Escape control characters, so that a class or file name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        erase_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        return erase_progress_bar + level + escape_text(record.getMessage())


@contextmanager
def _configure_streams(logger: logging.Logger) -> Iterator[None]:
    """Send the library's messages to standard error, one line each."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    handler.setFormatter(_LineFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A dependency may give the root logger a handler too.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
        try:
            sys.stdout.flush()
        except OSError:  # Python would flush again at exit, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

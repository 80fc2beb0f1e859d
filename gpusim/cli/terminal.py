"""The command's errors, warnings and output streams."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from gpusim.common.errors import GpusimError, log


def print_error(error: GpusimError | OSError) -> int:
    """Print the error on one line, and return the exit status."""
    fix = "; check the path, its permissions and the free disk space" if isinstance(error, OSError) else ""
    print("error:", *f"{error}{fix}".splitlines(), file=sys.stderr)
    return 2


@contextmanager
def terminal() -> Iterator[None]:
    """Print each warning on a line of its own, and let the work go on when nobody reads the output any more."""
    usual_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard writes in a thread, and raises its error again in the main thread.
        if not isinstance(failure.exc_value, OSError):
            usual_hook(failure)

    log.handlers, log.propagate, threading.excepthook = [_Warnings()], False, hook
    out: Any = _Output(sys.stdout, BrokenPipeError)
    err: Any = _Output(sys.stderr, OSError)  # A log on a full disk must not hide the exit status.
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        log.handlers, log.propagate, threading.excepthook = [], True, usual_hook


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"warning: {record.getMessage()}", sys.stderr)  # tqdm keeps the line clear of a progress bar.


class _Output:
    """An unbuffered stream that discards what follows a failed write, as when `head` has seen enough."""

    def __init__(self, stream: TextIO, harmless: type[OSError]) -> None:
        self._stream, self._harmless = stream, harmless

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, self._harmless):
                raise
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

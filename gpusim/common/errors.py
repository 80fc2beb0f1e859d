"""This module defines how gpusim tells a user that something is wrong."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("gpusim")


class GpusimError(ValueError):
    """This error reports a problem that the user can fix. Its message is one line that names the cause and the fix."""


def as_argument(key: str, value: object) -> str:
    """Return `key=value` for a suggested command, quoted so that a shell passes it on unchanged."""
    return shlex.quote(f"{key}={value}")


@contextmanager
def needs_extra(extra: str, package: str | None = None) -> Iterator[None]:
    """Wrap the imports of an optional package, so that a failure names the extra to install."""
    name = package or extra
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != name:
            raise
        raise ModuleNotFoundError(f"this needs {name}; run: pip install 'gpusim[{extra}]'", name=name) from None

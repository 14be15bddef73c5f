"""The `pbjax` command."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from pbjax._numerics.devices import named_devices
from pbjax.cli._arguments import parser
from pbjax.cli._printing import say

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 for a certificate that fails, and 2 for bad input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # What goes to a file is UTF-8 whatever the locale, so that no label is mangled.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    arguments = parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), jax.default_device(_device(vars(arguments).get("device"))):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", sys.stderr)
            status = importlib.import_module(f"pbjax.cli._{arguments.command}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, MemoryError) as error:
        say(f"pbjax: {_cause(error)}", sys.stderr, wrap=False)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _device(name: tuple[str, int] | None) -> Any:
    if name is None:
        return jax.default_device.value
    kind, number = name
    if number >= len(devices := named_devices(kind)):
        raise ValueError(f"there is no {kind}:{number}: the last is {kind}:{len(devices) - 1}")
    return devices[number]


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: use fewer rows, or fewer columns"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)

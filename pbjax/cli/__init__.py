"""The `pbjax` command."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from pbjax.cli._arguments import parser
from pbjax.cli._process import hear_every_interrupt, keep_compiled_code, loading_libraries

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 for a certificate that fails, and 2 for bad input.

    Without `argv` this is the program itself, which takes over Ctrl-C and caches compiled code.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # What goes to a file is UTF-8 whatever the locale, so that no label is mangled.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    arguments, is_program = parser().parse_args(argv), argv is None
    with loading_libraries() if is_program else contextlib.nullcontext():
        command = importlib.import_module(f"pbjax.cli._{arguments.command}")
        from pbjax.cli._printing import say
    try:
        if is_program:
            hear_every_interrupt()
        with warnings.catch_warnings(), _on_device(vars(arguments).get("device"), is_program):
            warnings.simplefilter("default", UserWarning)
            # Nothing that leaves a certificate in doubt is only remarked on. New rows may drift.
            kind = "Warning" if arguments.command == "predict" else "Note"
            warnings.showwarning = lambda message, *_, **__: say(f"{kind}: {message}", sys.stderr)
            if is_program and vars(arguments).get("cache"):
                keep_compiled_code()
            status = command.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _is_out_of_memory(error):
            raise
        say(f"pbjax: {_cause(error)}", sys.stderr, wrap=False)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _on_device(name: tuple[str, int] | None, is_program: bool) -> contextlib.AbstractContextManager:
    if name is None:
        return contextlib.nullcontext()
    import jax

    from pbjax._numerics.devices import named_devices

    kind, number = name
    if is_program and kind == "cpu":  # or else JAX starts every backend, and raises if one fails
        jax.config.update("jax_platforms", "cpu")
    if number >= len(devices := named_devices(kind)):
        raise ValueError(f"there is no {kind}:{number}: the last is {kind}:{len(devices) - 1}")
    return jax.default_device(devices[number])


def _is_out_of_memory(error: Exception) -> bool:
    """XLA has no class for that error, and names it in the message."""
    return type(error).__name__ == "JaxRuntimeError" and "RESOURCE_EXHAUSTED" in str(error)


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: use fewer rows, or fewer columns"
    if _is_out_of_memory(error):
        return "the device is out of memory: use fewer rows or columns, or for a GPU --device cpu"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)

"""The entry point of the `pbjax` command, which sets up Ctrl-C, the device and the JAX cache."""

import contextlib
import gc
import importlib
import io
import os
import signal
import stat
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from pbjax.cli._arguments import parser

__all__ = ["main"]

_INTERRUPTED = 130
_CACHE_FILES, _CACHE_BYTES = 2000, 2**28


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 for a certificate that fails, and 2 for bad input.

    Without `argv` this is the program itself, which takes over Ctrl-C and caches compiled code.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # What goes to a file is UTF-8 whatever the locale, so that no label is mangled.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    a, is_program = parser().parse_args(argv), argv is None
    command = (_start if is_program else importlib.import_module)(f"pbjax.cli._{a.command}")
    from pbjax.cli._output import say

    def note(message: object, *_: object, **__: object) -> None:
        # A warning never leaves a certificate in doubt, but it may a prediction.
        with contextlib.suppress(BrokenPipeError):
            say(f"{'Warning' if a.command == 'predict' else 'Note'}: {message}", sys.stderr)

    try:
        with warnings.catch_warnings(), _on_device(vars(a).get("device"), is_program):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = note
            if is_program and vars(a).get("cache"):
                _keep_compiled_code()
            status = command.run(a)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:
        cause = "out of memory: use fewer rows, or fewer columns"
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # XLA has no class for this error
            raise
        cause = "the device is out of memory: use fewer rows or columns, or for a GPU --device cpu"
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ValueError as error:
        cause = str(error)
    say(f"pbjax: {cause}", sys.stderr, wrap=False)
    return 2


def _start(module: str) -> ModuleType:
    """Imports a command's module quickly, and makes Ctrl-C exit even where Python would drop it."""
    # OpenBLAS's idle threads then spin for 2^20 cycles, instead of a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    handler, hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    if handler is signal.default_int_handler:  # some imports swallow a KeyboardInterrupt
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    gc.disable()
    command = importlib.import_module(module)
    gc.freeze()  # what the imports created lasts until the end
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    sys.unraisablehook = lambda dropped: (  # finalisers swallow one too
        os._exit(_INTERRUPTED) if dropped.exc_type is KeyboardInterrupt else hook(dropped)
    )
    return command


def _on_device(name: tuple[str, int] | None, is_program: bool) -> contextlib.AbstractContextManager:
    if name is None:
        return contextlib.nullcontext()
    import jax

    from pbjax._numerics.precision import named_devices

    kind, number = name
    if is_program and kind == "cpu":  # or else JAX starts every backend, and raises if one fails
        jax.config.update("jax_platforms", "cpu")
    if number >= len(devices := named_devices(kind)):
        raise ValueError(f"there is no {kind}:{number}: the last is {kind}:{len(devices) - 1}")
    return jax.default_device(devices[number])


def _keep_compiled_code() -> None:
    """Turns on JAX's compilation cache in the user's cache folder, unless one is already set.

    A full or damaged cache is emptied. JAX's own size limit would scan the folder at every write.
    """
    import jax
    import platformdirs

    def empty() -> None:
        for entry in folder.glob("*"):
            with contextlib.suppress(OSError):  # another command may be emptying it too
                entry.unlink()

    folder = platformdirs.user_cache_path("pbjax", appauthor=False).resolve() / "compiled"
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    with contextlib.suppress(OSError):  # doing without a cache only costs time
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and not _is_private(folder):
            return
        sizes = [entry.stat().st_size for entry in os.scandir(folder)]
        if len(sizes) > _CACHE_FILES or sum(sizes) > _CACHE_BYTES:
            empty()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        show = warnings.showwarning
        warnings.showwarning = lambda message, *where, **more: (
            empty() if "compilation cache" in str(message) else show(message, *where, **more)
        )


def _is_private(folder: Path) -> bool:
    """Whether no other user can write to the folder or replace it, and so have their code run."""
    user, own = os.getuid(), folder.lstat()
    for above in map(Path.stat, folder.parents):
        others = 0o002 if above.st_gid == user else 0o022  # many systems give each user a group
        is_open = above.st_mode & others and not above.st_mode & stat.S_ISVTX
        if is_open or above.st_uid not in (0, user):
            return False
    return own.st_uid == user and own.st_mode & 0o722 == 0o700 and not folder.is_symlink()

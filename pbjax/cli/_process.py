"""What the command sets for its whole process: a quick start, Ctrl-C, and a cache of code."""

import contextlib
import gc
import os
import signal
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_INTERRUPTED = 130
_CACHE_FILES, _CACHE_BYTES = 2000, 2**28


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """For the program's imports. Ctrl-C exits at once, since some swallow KeyboardInterrupt.

    What they create lasts until the end, so the garbage collector never looks at it.
    """
    # OpenBLAS's idle threads then spin for 2^20 cycles, instead of a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    gc.disable()
    before = signal.getsignal(signal.SIGINT)
    if before is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        gc.freeze()
        gc.enable()


def hear_every_interrupt() -> None:
    """Python drops a KeyboardInterrupt that meets a finaliser, or JAX's hook in the collector."""
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            os._exit(_INTERRUPTED)
        usual(dropped)

    sys.unraisablehook = hook


def keep_compiled_code() -> None:
    """Let JAX keep what it compiles in the user's cache folder, unless it has a folder already.

    The folder is emptied if it is full, and in place of any warning that JAX cannot use an entry.
    JAX's own limit is not set, since it scans the folder at every write.
    """
    import jax
    import platformdirs

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = platformdirs.user_cache_path("pbjax", appauthor=False).resolve() / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and not _is_private(folder):
            return
        sizes = [entry.stat().st_size for entry in os.scandir(folder)]
    except OSError:  # doing without a cache only costs time
        return
    if len(sizes) > _CACHE_FILES or sum(sizes) > _CACHE_BYTES:
        _empty(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning
    warnings.showwarning = lambda message, *where, **more: (
        _empty(folder)
        if "persistent compilation cache" in str(message)
        else show(message, *where, **more)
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


def _empty(folder: Path) -> None:
    for entry in folder.glob("*"):
        with contextlib.suppress(OSError):  # another command may be emptying it too
            entry.unlink()

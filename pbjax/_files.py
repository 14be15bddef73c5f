"""Regular files, written so that a reader sees either all of one or what was there before."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def require_regular(path: str | os.PathLike[str]) -> None:
    """Raise for a folder, a pipe or a device, whose reader could wait or read for ever."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"{path} is not a regular file")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block ends without an error."""
    require_regular(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(f"{path} cannot be written ({error.strerror or error})") from error
    finally:
        draft.unlink(missing_ok=True)

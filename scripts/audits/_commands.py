"""The `pbjax` command, run in this process on a file with the given content."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import pbjax as pb
from audits.case import DELTA
from pbjax.cli import main


def command(name: str, content: str | bytes, *flags: str) -> pb.Certificate:
    """The certificate that it prints. If it refuses, its message is raised as a `ValueError`."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(said := io.StringIO()),
    ):
        path = Path(folder, "table")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if main([name, str(path), "--json", "--delta", str(DELTA), *flags]):
            raise ValueError(said.getvalue())
    return pb.Certificate.from_json(printed.getvalue())


def certified_table(content: str) -> Any:
    """The model that `pbjax certify` saves."""
    with tempfile.TemporaryDirectory() as folder:
        printed = command("certify", content, "--save", path := f"{folder}/model")
        model = pb.load(path)
    if printed != model.certificate_:
        raise AssertionError("the model was saved with another certificate than was printed")
    return model

"""Run the gallery's notebooks, each in a kernel of its own. Their assertions check the results.

A notebook is skipped if its cell with the tag `download` fails. A long one has a short form, which
runs unless outputs are being stored.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

from pbjax.storage import replacing

FOLDER = Path(__file__).parents[1] / "notebooks"


def kinds_of_output(notebook: nbformat.NotebookNode) -> list[list[list[str]]]:
    """For each cell, the formats of what it displays. Numbers may differ between machines."""
    return [
        [sorted(output.data) for output in cell.outputs if "data" in output]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


class UnavailableError(Exception):
    """A notebook could not get its model or its data."""


def skip_a_failed_download(cell: nbformat.NotebookNode, execute_reply: dict, **_: object) -> None:
    if "download" in cell.metadata.get("tags", ()):
        raise UnavailableError("{ename}: {evalue:.200}".format(**execute_reply["content"]))


def run(path: Path, *, store: bool) -> str | None:
    """What is wrong with this notebook, if anything."""
    notebook = nbformat.read(path, as_version=4)
    stored = kinds_of_output(notebook)
    with tempfile.TemporaryDirectory() as scratch:
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{scratch}/kernel"})
        client = NotebookClient(
            notebook, config=sockets, timeout=1800, record_timing=False, coalesce_streams=True
        )
        client.on_cell_error = skip_a_failed_download
        try:
            client.execute(cwd=scratch, env=os.environ | {"PBJAX_SHORT": "" if store else "1"})
        except CellExecutionError as error:
            return str(error)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        remarks = [output for output in cell.outputs if output.get("name") == "stderr"]
        if warnings := [output.text for output in remarks if "Warning" in output.text]:
            return warnings[0]
        cell.outputs = [output for output in cell.outputs if output not in remarks]
    if not store:
        return None if kinds_of_output(notebook) == stored else "its stored outputs are out of date"
    with replacing(path) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, all")
    parser.add_argument("--store", action="store_true", help="keep the new outputs")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count() or 1))
    a = parser.parse_args()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def passes(path: Path) -> bool:
        began = time.perf_counter()
        try:
            fault = run(path, store=a.store)
        except UnavailableError as reason:
            print(f"{path.stem}: skipped, as a download failed. {reason}", flush=True)
            return not a.store
        print(f"{path.stem}: {time.perf_counter() - began:.0f} s. {fault or ''}", flush=True)
        return fault is None

    with ThreadPoolExecutor(a.jobs) as pool:
        outcomes = list(pool.map(passes, a.paths or sorted(FOLDER.glob("*.ipynb"))))
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()

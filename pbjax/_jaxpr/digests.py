"""Digests by which two runs, or two processes, know that they do the same work."""

import functools
import hashlib
import importlib
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from pbjax._jaxpr.compilation import Structure
from pbjax._jaxpr.programs import Program
from pbjax._numerics.arrays import on_host


def digest(parts: Iterable[Any]) -> str:
    """The SHA-256 digest of texts and arrays, with their dtypes and shapes."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, Array) and not (part.is_fully_addressable or part.is_fully_replicated):
            # The array is sharded across processes, all of which must make this call.
            part = multihost_utils.process_allgather(part, tiled=True)
        array = np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else on_host(part)
        sha.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return sha.hexdigest()


def steps_digest(program: Program) -> str:
    """A digest of a program without its constants. It is comparable only under one `software`."""
    return digest([re.sub(r"0x[0-9a-f]+", "", repr(Structure(program.jaxpr)))])


def program_digest(program: Program) -> str:
    """A digest of a program's steps and its constants."""
    return digest([steps_digest(program), *program.constants])


def software() -> str:
    """The versions of pbjax, JAX and optax, with a digest that tells checkouts of pbjax apart."""
    version = importlib.import_module("pbjax").__version__  # it may not be installed
    others = (f"{name} {metadata.version(name)}" for name in ("jax", "optax"))
    return ", ".join([f"pbjax {version} ({_source_digest()})", *others])


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(file.read_text("utf-8") for file in files)[:12]

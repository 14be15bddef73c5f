"""Sending the chunks of one subgrid to the devices, and waiting for them."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._jaxpr.compilation import recall_or_build
from pbjax._jaxpr.grids import CellProgram, SharedWork
from pbjax._numerics.arrays import is_key
from pbjax._numerics.devices import first_local
from pbjax.sweeps import _chunks
from pbjax.sweeps._cells import TracedCell
from pbjax.sweeps._checkpoint import StoredChunks
from pbjax.sweeps._chunks import Chunking
from pbjax.sweeps._devices import ChunkFunction
from pbjax.sweeps._grid import Box
from pbjax.sweeps._tables import Record

_SHARED_BYTES = 2**29  # what the results of shared work may always take


class ChunkLoop:
    """Evaluates the chunks of a subgrid, and keeps on the devices the work that they share.

    The results of work on one axis are kept for every chunk of that axis if they fit in memory.
    Otherwise only the latest are, and the chunks come in the order that changes that axis least.

    Args:
        program: What is evaluated: the cell's own analysis, or its floors.
        bar: A progress bar, which counts the cells that are done.
    """

    def __init__(
        self,
        cell: TracedCell,
        program: CellProgram,
        chunking: Chunking,
        devices: Sequence[Any],
        keep: int | None = None,
        bar: Any = None,
    ) -> None:
        self._subgrid, self._chunking, self._bar = cell.subgrid, chunking, bar
        budget = _chunks.memory_budget(first_local(devices))
        competing = tuple(cell.subgrid.grid.competing)
        settings = program, chunking, tuple(devices), competing, keep
        self._function = function = recall_or_build(settings, lambda: ChunkFunction(*settings))
        self._padded = [b * s for b, s in zip(chunking.block, chunking.split, strict=True)]
        self._constants = function.place([*cell.analysis.constants, *cell.program.constants])
        self._key = function.place(cell.subgrid.grid.key)
        self._entries: list[tuple[range, Any]] = [(range(0), None)] * len(chunking.shape)
        # For each piece of shared work: its results by the span of its axis, and its latest.
        self._caches: list[dict[range | None, Any]] = [{} for _ in function.shared_work]
        self._latest = [self._placeholders(work) for work in function.shared_work]
        sizes = {
            k: work.nbytes * chunking.block[k] * chunking.counts[k]
            for work in function.shared_work
            if (k := work.dimension) is not None
        }
        self._too_large = {k for k, size in sizes.items() if size > max(budget, _SHARED_BYTES)}
        self._order = sorted(range(len(chunking.shape)), key=lambda k: -sizes.get(k, 0))

    def overlap(
        self, boxes: Iterable[Box] | None = None, *, meanwhile: Callable[[], object] = tuple
    ) -> Iterator[tuple[Box, Record]]:
        """These chunks, or all. One is read once the next is under way, so devices never wait."""
        running: list[tuple[Box, Any]] = []
        for box in boxes or self._chunking.boxes(self._order):
            running.append((box, self._launch(box)))
            if len(running) > 1:
                yield self._finished(*running.pop(0))
        meanwhile()
        yield self._finished(*running[0])

    def _finished(self, box: Box, record: Any) -> tuple[Box, Record]:
        if self._function.trains:
            _wait_for(record["value"])
        record = self._function.on_host(record)
        self._count(box)
        return box, record

    def _count(self, box: Box) -> None:
        if self._bar is not None:
            self._bar.update(math.prod(map(len, box)))

    def resume(self, stored: StoredChunks) -> Iterator[tuple[Box, Record]]:
        """Every chunk. One is on disk before the next starts, so that a kill loses only one."""
        stored.chunk = self._chunking.chunk
        stored.verify(self._chunking.boxes(self._order), self._evaluate)
        for box in self._chunking.boxes(self._order):
            if (record := stored.read(box)) is None:
                stored.write(box, record := self._evaluate(box))
            self._count(box)
            yield box, record

    def _evaluate(self, box: Box) -> Record:
        return self._function.on_host(self._launch(box))

    def _launch(self, box: Box) -> Any:
        """Start a chunk, and return its record while the devices still work on it."""
        function, works = self._function, self._function.shared_work
        for k, length in enumerate(self._padded):
            if self._entries[k][0] != box[k]:
                own = self._subgrid.entries(k, box[k].start + np.arange(length), box[k].stop)
                self._entries[k] = box[k], function.place(own, k)
        inputs = [placed for _, placed in self._entries], self._key
        spans = [None if work.dimension is None else box[work.dimension] for work in works]
        cached = [cache.get(span) for cache, span in zip(self._caches, spans, strict=True)]
        earlier = [x or latest for x, latest in zip(cached, self._latest, strict=True)]
        missing = np.array([x is None for x in cached], bool)
        record, self._latest = function(self._constants, inputs, earlier, missing)
        for work, cache, span, results in zip(
            works, self._caches, spans, self._latest, strict=True
        ):
            if work.dimension in self._too_large:
                cache.clear()
            cache[span] = results
        return record

    def _placeholders(self, work: SharedWork) -> list[jax.Array]:
        """Arrays shaped like the results of shared work, for the call that first computes them."""
        leading = [self._padded[k] for k in work.dimensions]
        zeros = [
            (jnp if is_key(x) else np).zeros((*leading, *x.shape), x.dtype) for x in work.types
        ]
        return self._function.place(zeros, work.dimension, like_results=True)


def _wait_for(result: Any) -> None:
    """Wait in short naps, which Ctrl-C can end. A device goes on to the end of its chunk."""
    began = time.perf_counter()
    while not result.is_ready():
        time.sleep(min(0.05, 1e-3 + (time.perf_counter() - began) / 100))

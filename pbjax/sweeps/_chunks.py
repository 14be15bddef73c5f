"""Cutting a subgrid into chunks that fit in memory, and evaluating them on the devices."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from pbjax._jaxpr.compilation import options_for, recall_or_build
from pbjax._jaxpr.grids import CellProgram, SharedWork
from pbjax._jaxpr.programs import size, type_of
from pbjax._numerics.arrays import is_key
from pbjax._numerics.precision import first_local
from pbjax._numerics.sharing import put
from pbjax.sweeps._grid import Box, Entry
from pbjax.sweeps._tables import FAILED, OUT_OF_RANGE, STATUSES, Record, worst_status
from pbjax.sweeps._tracing import TracedCell

MOST_CELLS = 2**30  # positions within a block are 32-bit
_SHARED_BYTES = 2**29  # what the results of shared work may always take
_SMALL_BYTES = 2**12


class Limits(NamedTuple):
    """Size limits for the block of cells that one device evaluates at once.

    Attributes:
        bytes: The most memory for a block.
        floor_bytes: The most memory for a block in the pass that bounds cells' values from below.
        cells: The most cells, if they do not train.
        trainings: The most cells, if they call `minimize`.
        screened: The target number of cells, if those lower bounds are used to skip chunks.
    """

    bytes: int
    floor_bytes: int
    cells: int
    trainings: int
    screened: int


_CPU = Limits(2**26, 2**24, 2**18, 256, 2**16)  # larger blocks leave the cache


def limits_of(devices: Sequence[Any]) -> Limits:
    """Limit the memory and the number of sweep cells that one device evaluates at once.

    On a CPU the limits are fixed. On an accelerator, at most a quarter of its memory is used.
    """
    if (device := first_local(devices)).platform == "cpu":
        return _CPU
    # A power of two, so that processes agree although their limits differ a little.
    room = 2 ** int(math.log2(_memory_of(device) / 4))
    return Limits(room, room, MOST_CELLS, 4096, 2**22)


def _memory_of(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit", 2**32)


@dataclasses.dataclass(frozen=True)
class Chunking:
    """A division of a subgrid into chunks of one shape, so that one compilation serves them all.

    Attributes:
        shape: The shape of the subgrid.
        chunk: How many entries of each axis go into one call. The last chunks are padded.
        devices: How many devices share a call.
    """

    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    devices: int

    @property
    def split(self) -> tuple[int, ...]:
        """The number of devices across which each axis of a chunk is split, for least padding."""
        split, left = [1] * len(self.chunk), self.devices
        while left > 1:
            divisors = (f for f in range(left, 1, -1) if left % f == 0)
            factor = next(f for f in divisors if all(f % g for g in range(2, f)))  # a prime
            lengths = [math.ceil(c / s) for c, s in zip(self.chunk, split, strict=True)]
            shrinking = [(math.ceil(x / factor) / x, -x) for x in lengths]
            split[shrinking.index(min(shrinking))] *= factor
            left //= factor
        return tuple(split)

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of the part of a chunk of the grid that one device evaluates."""
        return tuple(math.ceil(c / s) for c, s in zip(self.chunk, self.split, strict=True))

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(math.ceil(n / c) for n, c in zip(self.shape, self.chunk, strict=True))

    def boxes(self, order: Sequence[int]) -> Iterator[Box]:
        """Yield each chunk's index ranges. The first dimension in `order` changes most slowly."""
        for numbers in itertools.product(*(range(self.counts[k]) for k in order)):
            number = dict(zip(order, numbers, strict=True))
            yield self.box([number[k] for k in range(len(self.shape))])

    def box(self, numbers: Sequence[Any]) -> Box:
        """Return the index ranges of the chunk that is number `numbers[k]` along each axis k."""
        return tuple(
            range(k * c, min(k * c + c, n))
            for k, n, c in zip(numbers, self.shape, self.chunk, strict=True)
        )

    def fitting(self, cells: float, program: CellProgram | None = None, room: int = 1) -> Self:
        """Halve the chunks until each device's part has at most `cells` cells and `room` bytes."""
        sizes = [*program.footprint.items()] if program else []
        if program and not program.spanned:
            sizes.append((frozenset(range(len(self.shape))), program.recorded_bytes))
        room = max(room, 2 * sum(x for _, x in sizes))  # One large entry must not halve all axes.

        def load(block: Sequence[float]) -> float:
            needed = sum(x * math.prod(block[k] for k in dimensions) for dimensions, x in sizes)
            return max(needed / room, math.prod(block) / min(cells, MOST_CELLS))

        found = self
        while load(block := found.block) > 1 and max(block, default=1) > 1:
            halved = [
                (load([x / 2 if j == k else x for j, x in enumerate(block)]), -length, k)
                for k, length in enumerate(block)
                if length > 1
            ]
            found = found.halved(min(halved)[-1])
        return found

    def halved(self, dimension: int) -> Self:
        """Return a copy whose chunks are half as long along `dimension`, rounded up."""
        chunk = (math.ceil(x / 2) if k == dimension else x for k, x in enumerate(self.chunk))
        return dataclasses.replace(self, chunk=tuple(chunk))


class ChunkLoop:
    """Evaluates part of a sweep's grid chunk by chunk, caching results that chunks have in common.

    Results that depend on one axis alone stay on the devices, for its whole length if they fit.
    Otherwise only the latest are, and the chunks come in the order that changes that axis least.

    Args:
        program: What is evaluated: the cell's own program, or one for lower bounds on its values.
        keep: How many best cells a device returns for each δ and entry of `over`, or None for all.
    """

    def __init__(
        self,
        cell: TracedCell,
        program: CellProgram,
        chunking: Chunking,
        devices: Sequence[Any],
        keep: int | None = None,
    ) -> None:
        self._subgrid, self.chunking, self._trains = cell.subgrid, chunking, bool(program.codes)
        settings = program, chunking, tuple(devices), tuple(cell.subgrid.grid.competing), keep
        self._function = function = recall_or_build(settings, lambda: ChunkFunction(*settings))
        self._padded = [b * s for b, s in zip(chunking.block, chunking.split, strict=True)]
        self._constants = function.place([*program.constants, *cell.program.constants])
        self._key = function.place(cell.subgrid.grid.key)
        self._entries: list[tuple[range, Any]] = [(range(0), None)] * len(chunking.shape)
        # For each piece of shared work: its results by the span of its axis, and its latest.
        self._caches: list[dict[Box, Any]] = [{} for _ in function.shared_work]
        self._latest = [*map(self._placeholders, function.shared_work)]
        sizes = {
            k: sum(map(size, work.results)) * chunking.block[k] * chunking.counts[k]
            for work in function.shared_work
            for k in work.dimensions
        }
        room = max(limits_of(devices).bytes, _SHARED_BYTES)
        self._too_large = {k for k, needed in sizes.items() if needed > room}
        self._order = sorted(range(len(chunking.shape)), key=lambda k: -sizes.get(k, 0))

    def boxes(self) -> Iterator[Box]:
        """Yield each chunk's index ranges, in the order that repeats the least shared work."""
        return self.chunking.boxes(self._order)

    def evaluate(self, box: Box) -> Record:
        """Evaluate one chunk of cells, and return its results as NumPy arrays by name."""
        return self._finished(self._launch(box))

    def overlap(
        self, boxes: Iterable[Box], meanwhile: Callable[[], object] = tuple
    ) -> Iterator[tuple[Box, Record]]:
        """Evaluate chunks, and read each only once the next is under way, so devices never wait.

        Args:
            meanwhile: Work for the host, which is done while the devices are on the last chunk.
        """
        running: list[tuple[Box, Any]] = []
        for box in boxes:
            running.append((box, self._launch(box)))
            if len(running) > 1:
                yield running[0][0], self._finished(running.pop(0)[1])
        meanwhile()
        yield running[0][0], self._finished(running[0][1])

    def _finished(self, record: Any) -> Record:
        began = time.perf_counter()
        while self._trains and not record["value"].is_ready():  # in short naps, which Ctrl-C ends
            time.sleep(min(0.05, 1e-3 + (time.perf_counter() - began) / 100))
        return self._function.on_host(record)

    def _launch(self, box: Box) -> Any:
        """Start evaluating the chunk of cells `box`, and return its results without waiting."""
        function, works = self._function, self._function.shared_work
        for k, length in enumerate(self._padded):
            if self._entries[k][0] != box[k]:
                own = self._subgrid.entries(k, box[k].start + np.arange(length), box[k].stop)
                self._entries[k] = box[k], function.place(own, [k])
        inputs = [placed for _, placed in self._entries], self._key
        spans = [tuple(box[k] for k in work.dimensions) for work in works]
        cached = [cache.get(span) for cache, span in zip(self._caches, spans, strict=True)]
        earlier = [x or latest for x, latest in zip(cached, self._latest, strict=True)]
        # This array is always on the devices, so that it decides where the call runs.
        missing = function.place(np.array([x is None for x in cached], bool), always=True)
        record, self._latest = function.compiled(self._constants, inputs, earlier, missing)
        for k, work in enumerate(works):
            if work.dimensions & self._too_large:
                self._caches[k].clear()
            self._caches[k][spans[k]] = self._latest[k]
        return record

    def _placeholders(self, work: SharedWork) -> list[Array]:
        """Zeros in place of the cached results of `work`, for the first chunk, which has none."""
        leading, types = [self._padded[k] for k in work.dimensions], map(type_of, work.results)
        zeros = [(jnp if is_key(x) else np).zeros((*leading, *x.shape), x.dtype) for x in types]
        return self._function.place(zeros, work.dimensions, always=True)


class ChunkFunction:
    """The compiled function that evaluates a sweep's chunks of one shape, split across devices.

    Attributes:
        shared_work: The computations that chunks have in common, whose results can be reused.
        compiled: Maps (constants, inputs, cached results of `shared_work`, flags for those missing)
            to the chunk's results by name and the results of `shared_work`.
    """

    def __init__(
        self,
        cell: CellProgram,
        chunking: Chunking,
        devices: Sequence[Any],
        competing: Sequence[int],
        keep: int | None,
    ) -> None:
        dimensions = range(len(chunking.shape))
        self._cell, self._block, self._competing = cell, chunking.block, competing
        self._slicing = [k for k in dimensions if k not in competing]
        self._keep = keep and min(keep, math.prod(self._block[k] for k in competing))
        # Vector instructions run along the last dimension, so the longest goes there.
        self._order = sorted(dimensions, key=lambda k: self._block[k])
        cut = {k for k in dimensions if chunking.counts[k] > 1}
        alone = map(frozenset, [(), *([k] for k in dimensions)])
        repeated = [cell.shared_work(own) for own in alone if cut - own]
        self.shared_work = [work for work in repeated if work.results]
        self._device, self._mesh = devices[0], None
        if len(devices) > 1:
            names, types = (*map(str, dimensions),), (AxisType.Auto,) * len(dimensions)
            self._mesh = Mesh(np.reshape(devices, chunking.split), names, axis_types=types)
            self.compiled = self._sharded(self._mesh)
        else:
            # Training runs in float32 only pick the winner, which is measured again.
            is_search = cell.codes and not jax.enable_x64.value
            options = options_for(cell.work * math.prod(chunking.shape)) if is_search else None
            self.compiled = jax.jit(self._evaluate, keep_unused=True, compiler_options=options)

    def place(self, tree: Any, along: Iterable[int] = (), *, always: bool = False) -> Any:
        """Put arrays on the devices, sharded along the grid axes `along`, or else replicated.

        With a single device, small NumPy arrays stay on the host unless `always` is set, since
        passing them straight to the compiled function is faster.
        """

        def place(x: Any) -> Any:
            if self._mesh is not None:
                return put(x, NamedSharding(self._mesh, _spec(along)))
            is_small = isinstance(x, np.ndarray) and x.nbytes <= _SMALL_BYTES
            return x if is_small and not always else jax.device_put(x, self._device)

        return jax.tree.map(place, tree)

    def on_host(self, record: dict[str, Array]) -> Record:
        """Copy a chunk's results to NumPy, with their dimensions in the order of the grid."""
        arrays = {name: np.asarray(array) for name, array in record.items()}
        if self._keep:
            return arrays
        moved = range(len(self._order))
        return {name: np.moveaxis(x, moved, self._order) for name, x in arrays.items()}

    def _sharded(self, mesh: Mesh) -> Callable[..., Any]:
        inputs = [_spec([k]) for k in range(len(self._block))], Spec()
        shared = [_spec(work.dimensions) for work in self.shared_work]
        record = _spec(self._order)
        if self._keep:
            record = Spec(*map(str, self._slicing), tuple(map(str, self._competing)) or None)
        sharded = jax.shard_map(
            self._evaluate,
            mesh=mesh,
            in_specs=(Spec(), inputs, shared, Spec()),
            out_specs=(record, shared),
            check_vma=False,
        )
        sharding = functools.partial(NamedSharding, mesh)
        # Every process reads the whole record.
        specs = record if sharding(record).is_fully_addressable else Spec(), shared
        return jax.jit(sharded, out_shardings=jax.tree.map(sharding, specs), keep_unused=True)

    def _evaluate(self, constants: Any, inputs: Any, earlier: Any, missing: Any) -> tuple[Any, Any]:
        """Evaluate one device's share of a chunk. This is the function behind `compiled`."""
        lengths = {k: self._block[k] for k in self._order}
        reusable = [*zip(self.shared_work, earlier, missing, strict=True)]
        (values, *rest), shared = self._cell.on_block(constants, inputs, lengths, reusable)
        columns, codes = rest[: len(self._cell.columns)], rest[len(self._cell.columns) :]
        record = {"value": values} | {str(k): column for k, column in enumerate(columns)}
        if codes:
            values, codes = lax.optimization_barrier((values, codes))  # fused, they compile slowly
            record["status"] = worst_status(values, codes)
            is_lost = (record["status"] == FAILED) & (values != OUT_OF_RANGE)
            record["value"] = jnp.where(is_lost, jnp.nan, values)
        if self._keep:
            record = self._best_cells(lax.optimization_barrier(record), inputs[0], self._keep)
        return record, shared

    def _best_cells(
        self, record: dict[str, Array], entries: Sequence[Entry], keep: int
    ) -> dict[str, Array]:
        """Pick a device's `keep` best cells per δ and `over`, with positions and status counts."""
        slices = [self._block[k] for k in self._slicing]
        rivals = [self._block[k] for k in self._competing]
        order = [self._order.index(k) for k in (*self._slicing, *self._competing)]

        def by_slice(x: Array) -> Array:
            moved = jnp.moveaxis(x, order, range(len(order)))
            return moved.reshape(*slices, math.prod(rivals), *x.shape[len(order) :])

        masks = [entries[k]["is_real"] for k in self._competing]
        masks = jnp.meshgrid(*masks, indexing="ij", sparse=True)
        is_real = functools.reduce(jnp.logical_and, masks, jnp.array(True)).ravel()
        record = {name: by_slice(x) for name, x in record.items()}
        failed = (is_real & jnp.isnan(record["value"])).sum(axis=-1)
        counts = [is_real.sum() - failed, *[jnp.zeros_like(failed)] * (FAILED - 1), failed]
        if "status" in record:
            counts = [(is_real & (record["status"] == k)).sum(-1) for k in range(len(STATUSES))]
        places, found = _smallest(jnp.where(is_real, record["value"], jnp.nan), keep)

        def pick(x: Array) -> Array:
            index = places.reshape(places.shape + (1,) * (x.ndim - places.ndim))
            return jnp.take_along_axis(x, index, axis=len(slices))

        position = jnp.zeros((*places.shape, len(rivals)), jnp.int32)
        for j, place in enumerate(jnp.unravel_index(places, rivals)):
            position = position.at[..., j].set(entries[self._competing[j]]["index"][place])
        best = {name: pick(x) for name, x in record.items()}
        return best | {
            "value": jnp.where(found, best["value"], jnp.nan),
            "position": jnp.where(found[..., None], position, -1),
            "counts": jnp.stack(counts, axis=-1)[..., None, :],
        }


def _spec(dimensions: Iterable[int]) -> Spec:
    return Spec(*map(str, dimensions))


def _smallest(values: Array, count: int) -> tuple[Array, Array]:
    """Return the indices of the `count` smallest values on the last axis, and which are not NaN.

    Among equals the first comes first. Sorting is slow, so the values are cut into groups, and only
    the `count` groups with the smallest minima are sorted.
    """
    *slices, length = values.shape
    width = math.isqrt(length // count)
    keys = jnp.where(jnp.isnan(values), jnp.inf, jnp.minimum(values, jnp.finfo(values.dtype).max))
    keys = jnp.pad(keys, [(0, 0)] * len(slices) + [(0, -length % width)], constant_values=jnp.inf)
    groups = lax.top_k(-keys.reshape(*slices, -1, width).min(axis=-1), count)[1]
    members = jnp.sort(groups)[..., None] * width + jnp.arange(width, dtype=groups.dtype)
    members = members.reshape(*slices, -1)
    lowest, places = lax.top_k(-jnp.take_along_axis(keys, members, -1), count)
    return jnp.take_along_axis(members, places, -1).clip(max=length - 1), lowest > -jnp.inf

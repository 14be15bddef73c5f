"""The compiled function that evaluates a chunk, with one block of it on each device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from pbjax._jaxpr.compilation import options_for
from pbjax._jaxpr.grids import CellProgram
from pbjax._numerics.sharing import put
from pbjax.sweeps._chunks import Chunking
from pbjax.sweeps._grid import Entry
from pbjax.sweeps._tables import FAILED, OUT_OF_RANGE, STATUSES, worst_status

_SMALL_BYTES = 2**12
_GROUP = 64  # cells that are ruled out together before a sort
_FEW = 32  # best cells, up to which finding them one at a time is faster than sorting


class ChunkFunction:
    """Evaluates chunks of one shape on a set of devices.

    Args:
        competing: The dimensions along which cells compete.
        keep: How many cells of each slice a block hands back, or None for all.

    Attributes:
        shared_work: The work that several chunks have in common, so that one can hand it on.
    """

    def __init__(
        self,
        cell: CellProgram,
        chunking: Chunking,
        devices: Sequence[Any],
        competing: Sequence[int],
        keep: int | None,
    ) -> None:
        self.trains = cell.trains
        # Cells in float32 only pick the winner, which is measured again.
        is_search = cell.trains and not jax.enable_x64.value
        self._options = options_for(cell.work * math.prod(chunking.shape)) if is_search else None
        self._cell, self._block = cell, chunking.block
        self._dimensions = range(len(chunking.shape))
        self._competing = list(competing)
        self._slicing = [k for k in self._dimensions if k not in competing]
        self._keep = keep and min(keep, math.prod(self._block[k] for k in competing))
        # Vector instructions run along the last dimension, so the longest goes there.
        self._order = sorted(self._dimensions, key=lambda k: self._block[k])
        cut = {k for k in self._dimensions if chunking.counts[k] > 1}
        repeated = [cell.shared_work(k) for k in (None, *self._dimensions) if cut - {k}]
        self.shared_work = [work for work in repeated if work.results]
        self._device, self._mesh = devices[0], None
        if len(devices) > 1:
            names = tuple(map(str, self._dimensions))
            types = (AxisType.Auto,) * len(names)
            self._mesh = Mesh(np.reshape(devices, chunking.split), names, axis_types=types)
        self._compiled = self._jitted()

    def __call__(self, constants: Any, inputs: Any, earlier: Any, missing: Any) -> tuple[Any, Any]:
        """A chunk's record, and the results of the shared work: `earlier`, unless `missing`."""
        missing = self.place(missing, like_results=True)  # it decides where the call runs
        return self._compiled(constants, inputs, earlier, missing)

    def place(self, tree: Any, dimension: int | None = None, *, like_results: bool = False) -> Any:
        """Arrays on the devices: cut like a dimension of the grid, or else whole on each.

        One device gets small NumPy arrays sooner from the call itself. They are left for that,
        unless they must be `like_results`, which take their place in later calls.
        """
        if self._mesh is None:
            return jax.tree.map(
                lambda x: (
                    x if _is_small(x) and not like_results else jax.device_put(x, self._device)
                ),
                tree,
            )
        sharding = NamedSharding(self._mesh, _spec(dimension))
        return jax.tree.map(lambda x: put(x, sharding), tree)

    def on_host(self, record: dict[str, Array]) -> dict[str, np.ndarray]:
        """A record in NumPy, with its dimensions in the order of the grid."""
        arrays = {name: np.asarray(array) for name, array in record.items()}
        if self._keep:
            return arrays
        moved = range(len(self._order))
        return {name: np.moveaxis(x, moved, self._order) for name, x in arrays.items()}

    def _jitted(self) -> Callable[..., Any]:
        if self._mesh is None:
            return jax.jit(self._evaluate, keep_unused=True, compiler_options=self._options)
        inputs = [_spec(k) for k in self._dimensions], Spec()
        shared = [_spec(work.dimension) for work in self.shared_work]
        record = Spec(*map(str, self._order))
        if self._keep:
            record = Spec(*map(str, self._slicing), tuple(map(str, self._competing)) or None)
        sharded = jax.shard_map(
            self._evaluate,
            mesh=self._mesh,
            in_specs=(Spec(), inputs, shared, Spec()),
            out_specs=(record, shared),
            check_vma=False,
        )
        sharding = functools.partial(NamedSharding, self._mesh)
        # Every process reads the whole record.
        is_local = sharding(record).is_fully_addressable
        specs = record if is_local else Spec(), shared
        return jax.jit(sharded, out_shardings=jax.tree.map(sharding, specs), keep_unused=True)

    def _evaluate(self, constants: Any, inputs: Any, earlier: Any, missing: Any) -> tuple[Any, Any]:
        """One device's block."""
        lengths = {k: self._block[k] for k in self._order}
        reusable = [*zip(self.shared_work, earlier, missing, strict=True)]
        values, columns, codes, shared = self._cell.on_block(constants, inputs, lengths, reusable)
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
        """The best cells of each slice with their positions, and a count of each status."""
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


def _is_small(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.nbytes <= _SMALL_BYTES


def _spec(dimension: int | None) -> Spec:
    return Spec() if dimension is None else Spec(str(dimension))


def _smallest(values: Array, count: int) -> tuple[Array, Array]:
    """Where the smallest lie along the last dimension, first of equals first, and which exist."""
    keys = jnp.where(jnp.isnan(values), jnp.inf, jnp.minimum(values, jnp.finfo(values.dtype).max))
    if count > _FEW:
        return _many_smallest(keys, count)
    index = jnp.arange(keys.shape[-1], dtype=jnp.int32)

    def take(keys: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        lowest = keys.min(axis=-1, keepdims=True)
        place = jnp.where(keys == lowest, index, index[-1]).min(axis=-1, keepdims=True)
        return jnp.where(index == place, jnp.inf, keys), (place[..., 0], lowest[..., 0] < jnp.inf)

    places, found = lax.scan(take, keys, length=count)[1]
    return jnp.moveaxis(places, 0, -1), jnp.moveaxis(found, 0, -1)


def _many_smallest(keys: Array, count: int) -> tuple[Array, Array]:
    """The same by sorting. The smallest lie in the `count` groups whose own least are smallest."""
    *slices, length = keys.shape
    if length < 2 * count * _GROUP:
        lowest, places = lax.top_k(-keys, count)
        return places, lowest > -jnp.inf
    padding = [(0, 0)] * len(slices) + [(0, -length % _GROUP)]
    keys = jnp.pad(keys, padding, constant_values=jnp.inf)
    groups = lax.top_k(-keys.reshape(*slices, -1, _GROUP).min(axis=-1), count)[1]
    members = jnp.sort(groups)[..., None] * _GROUP + jnp.arange(_GROUP, dtype=groups.dtype)
    members = members.reshape(*slices, -1)
    lowest, places = lax.top_k(-jnp.take_along_axis(keys, members, -1), count)
    return jnp.take_along_axis(members, places, -1).clip(max=length - 1), lowest > -jnp.inf

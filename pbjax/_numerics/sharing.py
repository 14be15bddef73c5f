"""Sharding data rows across devices and processes. JAX's compiler divides the work that follows."""

import contextlib
import contextvars
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from pbjax._numerics.arrays import is_key, on_host
from pbjax._numerics.checks import is_traced
from pbjax._numerics.precision import first_local, named_devices

_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def among(devices: str | Sequence[Any] | None) -> Iterator[None]:
    """Within the block, let `by_rows` shard arrays across these devices. None changes nothing."""
    if devices is None:
        yield
        return
    named = named_devices(devices)
    shared = Mesh(np.array(named), ("rows",), axis_types=(AxisType.Auto,))
    token = _mesh.set(shared if len(named) > 1 else None)
    try:
        with jax.default_device(first_local(named)):
            yield
    finally:
        _mesh.reset(token)


def mesh() -> Mesh | None:
    """The mesh of devices across which rows are being sharded, or None for a single device."""
    return _mesh.get()


def spans_processes() -> bool:
    """Whether rows are sharded across processes, which must all make the same compiled calls."""
    return (shared := mesh()) is not None and shared.is_multi_process


def is_first_process() -> bool:
    """Whether this process shows progress and writes files for all that share the rows."""
    shared: Any = mesh()
    return not shared or jax.process_index() == min(x.process_index for x in shared.devices.flat)


def whole(*axes: str) -> NamedSharding:
    """A sharding that splits leading dimensions over the mesh `axes`. With none, it replicates."""
    shared: Any = mesh()
    return NamedSharding(shared, PartitionSpec(*axes))


def by_rows(tree: Any) -> Any:
    """Shard each array's rows across the mesh. Rows are repeated to fill the last device."""
    if (shared := mesh()) is None:
        return tree

    def cut(x: Any) -> Any:
        if is_traced(x):
            return lax.with_sharding_constraint(x, whole("rows"))
        return put(x[np.arange(len(x) + -len(x) % shared.size) % len(x)], whole("rows"))

    return jax.tree.map(cut, _agreed(tree))


def placed(tree: Any) -> Any:
    """Put arrays on the default device, or a copy on every device of the mesh if there is one."""

    def place(x: Any) -> Any:
        if mesh() is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        is_there = isinstance(x, Array) and x.sharding.device_set == whole().device_set
        return x if is_there else put(x, whole())

    return jax.tree.map(place, _agreed(tree))


def _agreed(tree: Any) -> Any:
    """Return `tree`, or raise if the processes that share the rows hold different arrays in it."""
    # Processes cannot communicate during tracing, which any operation's result reveals.
    if spans_processes() and not is_traced((tree, lax.neg(0))):
        own = (x for x in jax.tree.leaves(tree) if getattr(x, "is_fully_addressable", True))
        checksum = zlib.crc32(repr([zlib.crc32(on_host(x).tobytes()) for x in own]).encode())
        if (multihost_utils.process_allgather(np.uint32(checksum)) != checksum).any():
            raise ValueError(
                "the processes differ in their rows, posterior, loss or key: make the same call in "
                "each, or pass devices=jax.local_devices() to let each work on its own"
            )
    return tree


def put(x: Any, sharding: NamedSharding) -> Array:
    """Shard an array that every process holds whole across the devices of all processes."""
    with jax.ensure_compile_time_eval():  # an objective may call this while it is being traced
        if sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        host = on_host(x)
        array = jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(x)) if is_key(x) else array

"""Sharing rows among devices and processes. JAX's compiler divides the work that follows."""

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
from pbjax._numerics.devices import first_local, named_devices

_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def among(devices: str | Sequence[Any] | None) -> Iterator[None]:
    """The scope in which `by_rows` cuts arrays among these devices. None changes nothing."""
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
    """The devices that now share the rows, unless there is only one."""
    return _mesh.get()


def spans_processes() -> bool:
    """Whether other processes share the rows. All must then make the same compiled calls."""
    return (shared := mesh()) is not None and shared.is_multi_process


def is_first_process() -> bool:
    """Whether this one shows the bar and writes the files, for all that share the rows."""
    shared: Any = mesh()
    return not shared or jax.process_index() == min(x.process_index for x in shared.devices.flat)


def whole(*axes: str) -> NamedSharding:
    """A copy on each of the devices, but cut along the leading dimensions that are named."""
    shared: Any = mesh()
    return NamedSharding(shared, PartitionSpec(*axes))


def by_rows(tree: Any) -> Any:
    """The same arrays, with some of their rows on each device."""
    if (shared := mesh()) is None:
        return tree

    def cut(x: Any) -> Any:
        if is_traced(x):
            return lax.with_sharding_constraint(x, whole("rows"))
        return put(x[np.arange(len(x) + -len(x) % shared.size) % len(x)], whole("rows"))

    return jax.tree.map(cut, _agreed(tree))


def placed(tree: Any) -> Any:
    """Arrays on the devices that now work, unless they are there already or are traced."""

    def place(x: Any) -> Any:
        if mesh() is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        is_there = isinstance(x, Array) and x.sharding.device_set == whole().device_set
        return x if is_there else put(x, whole())

    return jax.tree.map(place, _agreed(tree))


def _agreed(tree: Any) -> Any:
    """Each process fills only its own devices, so all must hold the same arrays."""
    if spans_processes() and not is_traced(tree):
        own = (x for x in jax.tree.leaves(tree) if getattr(x, "is_fully_addressable", True))
        checksum = zlib.crc32(repr([zlib.crc32(on_host(x).tobytes()) for x in own]).encode())
        if (multihost_utils.process_allgather(np.uint32(checksum)) != checksum).any():
            raise ValueError(
                "the processes differ in their rows, posterior, loss or key: make the same call in "
                "each, or pass devices=jax.local_devices() to let each work on its own"
            )
    return tree


def put(x: Any, sharding: NamedSharding) -> Array:
    """An array that every process holds whole, as one array across their devices."""
    if sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    host = on_host(x)
    array = jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(x)) if is_key(x) else array

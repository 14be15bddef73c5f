"""Sharing rows among devices and processes. JAX's compiler divides the work that follows."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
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

    return jax.tree.map(cut, tree)


def placed(tree: Any) -> Any:
    """Arrays on the devices that now work, unless they are there already or are traced."""

    def place(x: Any) -> Any:
        if mesh() is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        is_there = isinstance(x, Array) and x.sharding.device_set == whole().device_set
        return x if is_there else put(x, whole())

    return jax.tree.map(place, tree)


def put(x: Any, sharding: NamedSharding) -> Array:
    """An array that every process holds whole, as one array across their devices."""
    if sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    host = on_host(x)
    array = jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(x)) if is_key(x) else array

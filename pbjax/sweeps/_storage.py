"""The sweep file.

A pytree is stored as {"kind": …} with its parts. A container that pbjax does not know comes back as
a dictionary of its children, and a function on an axis as its name, since building either would
mean running code that the file names.
"""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax import posteriors
from pbjax._numerics.arrays import is_key, on_host
from pbjax._numerics.checks import one_of
from pbjax.certificates._certificate import from_entry, to_entry
from pbjax.optimize import Fit
from pbjax.storage._archive import ArrayReader, Format
from pbjax.sweeps._axes import COMPETING, Axis, objects
from pbjax.sweeps._grid import Grid
from pbjax.sweeps._tables import STATUSES, Results, row_of
from pbjax.sweeps._winners import Winners

FORMAT = Format("pbjax sweep", 2, "sweep")
_RECORDS = {"Fit": Fit} | {
    name: getattr(posteriors, name)
    for name in posteriors.__all__
    if dataclasses.is_dataclass(getattr(posteriors, name))
}
_SEQUENCES = {"list": list, "tuple": tuple}


def write(path: str | os.PathLike[str], results: Results, winners: Winners | None) -> None:
    grid = results.grid
    fields = {
        "axes": [*map(_encoded_axis, grid.axes)],
        "delta": np.asarray(grid.delta).tolist(),
        "delta_mc": grid.delta_mc,
        "side": results.side,
        "values": encoded(results.values),
        "outputs": encoded(results.outputs),
        "status": encoded(results.statuses),
        "positions": encoded(results.positions),
        "key": encoded(grid.key),
        "counts": results.counts,
        "winners": None,
    }
    if winners is not None:
        certificates = [*map(to_entry, winners.certificates.flat)]
        fields["winners"] = {"certificates": certificates, "params": encoded(winners.params)}
    FORMAT.write(path, fields)


def read(path: str | os.PathLike[str]) -> tuple[Results, Winners | None]:
    return FORMAT.read(path, _decoded_sweep)


def _decoded_sweep(document: dict[str, Any], array: ArrayReader) -> tuple[Results, Winners | None]:
    delta = np.array(document["delta"], float)
    grid = Grid(
        axes=tuple(_decoded_axis(entry, array) for entry in document["axes"]),
        delta=delta if delta.ndim else float(delta),
        delta_mc=document["delta_mc"],
        key=decoded(document["key"], array),
    )
    results = Results(
        grid=grid,
        side="upper" if document["version"] == 1 else document["side"],
        values=decoded(document["values"], array),
        outputs=decoded(document["outputs"], array),
        counts={name: int(n) for name, n in document["counts"].items()},
        statuses=decoded(document["status"], array),
        positions=decoded(document["positions"], array),
    )
    _check(results)
    if (winners := document["winners"]) is None:
        return results, None
    found = [None if c is None else from_entry(c) for c in winners["certificates"]]
    certificates = np.array(found, object).reshape([grid.shape[k] for k in grid.slicing])
    return results, Winners(certificates, decoded(winners["params"], array))


def _encoded_axis(axis: Axis) -> dict[str, Any]:
    has_only_names = axis.names is not None and axis.values.dtype == object
    return {
        "name": axis.name,
        "kind": axis.kind,
        "values": None if has_only_names else encoded(axis.values),
        "weights": encoded(axis.weights),
        "names": axis.names,
    }


def _decoded_axis(entry: dict[str, Any], array: ArrayReader) -> Axis:
    values, names = decoded(entry["values"], array), entry.get("names")
    if names is not None:
        names = tuple(names)
        values = objects(names) if values is None else values
        if values.shape != (len(names),) or not all(isinstance(name, str) for name in names):
            raise ValueError("the names on an axis do not match its entries")
    return Axis(entry["name"], entry["kind"], values, decoded(entry["weights"], array), names)


def _check(results: Results) -> None:
    grid, shape = results.grid, results.values.shape
    positions, statuses = results.positions, results.statuses
    one_of("side", results.side, ("upper", "lower"))
    if len({axis.name for axis in grid.axes}) < len(grid.axes) or any(
        axis.kind not in (*COMPETING, "over", "delta") for axis in grid.axes
    ):
        raise ValueError("an axis is repeated, or of an unknown kind")
    rivals, slices = ([grid.shape[k] for k in part] for part in (grid.competing, grid.slicing))
    expected = grid.shape if positions is None else (*slices, shape[-1])
    arrays = jax.tree.leaves((results.outputs, statuses))
    if shape != expected or any(x.shape[: len(shape)] != shape for x in arrays):
        raise ValueError("its arrays do not match its axes")
    if positions is not None and (
        positions.shape != (*shape, len(rivals)) or ((positions < -1) | (positions >= rivals)).any()
    ):
        raise ValueError("a cell lies outside its axes")
    if statuses is not None and (
        statuses.shape != shape or not np.isin(statuses, range(len(STATUSES))).all()
    ):
        raise ValueError("a status is unknown")


def encoded(tree: Any) -> Any:
    """A pytree in terms of JSON and NumPy arrays."""
    if tree is None:
        return None
    if is_key(tree):
        return {"kind": "key", "type": str(jax.random.key_impl(tree)), "data": on_host(tree)}
    if isinstance(tree, np.ndarray) and tree.dtype == object:
        return _encoded_objects(tree)
    if jax.tree_util.all_leaves([tree]):
        array = np.asarray(tree)
        # NumPy's files have no name for bfloat16 and its kin, all of which float32 holds exactly.
        data = array if array.dtype.kind in "biufc" else array.astype(np.float32)
        return {"kind": "array", "type": array.dtype.name, "data": data}
    name = type(tree).__name__
    if _SEQUENCES.get(name) is type(tree):
        return {"kind": name, "parts": [*map(encoded, tree)]}
    if _RECORDS.get(name) is type(tree):
        fields = [(field, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
        parts = [(field.name, x) for field, x in fields if x is not field.default]
    elif isinstance(tree, Mapping) and all(isinstance(key, str | int) for key in tree):
        name, parts = "dict", [*tree.items()]
    else:
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
        name, parts = "dict", [(jax.tree_util.keystr(k, simple=True), x) for k, x in children]
    return {"kind": name, "parts": [[key, encoded(child)] for key, child in parts]}


def decoded(entry: Any, array: ArrayReader) -> Any:
    """The pytree that `encoded` described."""
    if entry is None:
        return None
    if (kind := entry["kind"]) == "key":
        return jax.random.wrap_key_data(jnp.asarray(array(entry["data"])), impl=entry["type"])
    if kind == "array":
        if not jnp.issubdtype(dtype := jnp.dtype(entry["type"]), jnp.number) and dtype != np.bool:
            raise ValueError(f"an array holds {dtype}, not numbers")
        return array(entry["data"]).astype(dtype, copy=False)
    if kind == "objects":
        return _decoded_objects(entry, array)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decoded(part, array) for part in entry["parts"])
    parts = {key: decoded(child, array) for key, child in entry["parts"]}
    return parts if kind == "dict" else _RECORDS[kind](**parts)


def _encoded_objects(trees: np.ndarray) -> dict[str, Any]:
    """An array of pytrees that differ in shape. Those that are alike are stacked as one group."""
    groups: dict[Any, tuple[int, list[Any]]] = {}
    numbers = np.empty(trees.shape, np.int32)
    for place, tree in np.ndenumerate(trees):
        leaves, structure = jax.tree.flatten(tree)
        likeness = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        numbers[place], members = groups.setdefault(likeness, (len(groups), []))
        members.append(tree)
    stacks = [jax.tree.map(lambda *xs: np.stack(xs), *members) for _, members in groups.values()]
    return {"kind": "objects", "groups": numbers, "parts": [*map(encoded, stacks)]}


def _decoded_objects(entry: Any, array: ArrayReader) -> np.ndarray:
    numbers, stacks = array(entry["groups"]), [decoded(part, array) for part in entry["parts"]]
    rows = {number: itertools.count() for number in range(len(stacks))}
    trees = [row_of(stacks[number], next(rows[number])) for number in numbers.ravel().tolist()]
    return objects(trees).reshape(numbers.shape)

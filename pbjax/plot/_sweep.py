"""Curves and heat maps of a sweep."""

from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from pbjax._numerics.checks import one_of
from pbjax._numerics.rounding import digits
from pbjax.plot import _canvas
from pbjax.sweeps import Sweep
from pbjax.sweeps._axes import MINIMISED, Axis

_MOST_LABELS = 8
_STAR: dict[str, Any] = {
    "marker": "*",
    "markersize": 14,
    "linestyle": "none",
    "color": "crimson",
    "markeredgecolor": "white",
    "clip_on": False,
    "zorder": 3,
}


def curves(
    sweep: Sweep,
    x: str | None = None,
    *,
    by: str | None = None,
    at: Mapping[str, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The bound along one axis, with a star on the best cell of each δ and entry of `over`.

    Axes of posteriors, priors and choices that are not shown are minimised.

    Args:
        sweep: A result that holds every cell.
        x: The axis to draw along. By default it is the longest.
        by: An axis with one curve for each entry. By default it is δ or `over`, if one is left.
        at: An entry for each axis that is held fixed, such as `{"delta": 0.05}`.
        ax: Where to draw.
    """
    left = _left(sweep, at, x, by)
    x = left.pop(0).name if x is None and left else x
    by = (
        next((axis.name for axis in left if axis.kind not in MINIMISED), None) if by is None else by
    )
    shown, table = _view(sweep, [x] if by is None else [x, by], at)
    ax, places = _canvas.axes(ax), shown[0].labels
    order = np.argsort(places)
    columns = table.reshape(len(places), -1).T
    labelled = np.linspace(0, len(columns) - 1, _MOST_LABELS).round()
    for k, column in enumerate(columns):
        label = f"{_name(shown[1])} = {shown[1].labels[k]:.4g}" if by and k in labelled else None
        colour = mpl.colormaps["viridis"](0.85 * k / max(1, len(columns) - 1))
        marker = "." if len(places) < 25 else None
        ax.plot(places[order], column[order], color=colour, marker=marker, label=label)
    rows = _best(shown, table)
    if any(axis.kind in MINIMISED for axis in shown):
        ax.plot(places[rows[0]], table[rows], label=_caption(table[rows]), **_STAR)
    ax.set(xlabel=_name(shown[0]), ylabel="bound", title=_title(at))
    ax.set(xscale=_spacing(shown[0]), yscale=_canvas.scale(table, 20))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def heat_map(
    sweep: Sweep,
    x: str | None = None,
    y: str | None = None,
    *,
    at: Mapping[str, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The bound over two axes, with a star on the best cell. Cells that failed are grey.

    Args:
        sweep: A result that holds every cell.
        x: The axis across. By default it is the longest.
        y: The axis upward. By default it is the next longest.
        at: An entry for each axis that is held fixed. Others are minimised, as in `curves`.
        ax: Where to draw.
    """
    left = [axis.name for axis in _left(sweep, at, x, y)]
    names = [left.pop(0) if name is None and left else name for name in (x, y)]
    shown, table = _view(sweep, names, at)
    ax, (across, upward) = _canvas.axes(ax), (axis.labels for axis in shown)
    ordered = table[np.ix_(np.argsort(across), np.argsort(upward))]
    colours, norm = mpl.colormaps["viridis_r"].with_extremes(bad="0.8"), _canvas.scale(table, 3)
    mesh = ax.pcolormesh(*map(_edges, shown), ordered.T, cmap=colours, norm=norm, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, label="bound")
    if norm == "log":
        bar.ax.yaxis.set_major_formatter("{x:g}")
        bar.ax.yaxis.set_minor_formatter(_Plain(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
    rows = _best(shown, table)
    if any(axis.kind in MINIMISED for axis in shown):
        ax.plot(across[rows[0]], upward[rows[1]], label=_caption(table[rows]), **_STAR)
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    ax.set(xlabel=_name(shown[0]), ylabel=_name(shown[1]))
    ax.set(xscale=_spacing(shown[0]), yscale=_spacing(shown[1]))
    ax.set_title(_title(at), loc="left")
    return ax


class _Plain(LogFormatter):
    """0.2 in place of 2 × 10⁻¹, on the ticks that a logarithmic scale labels."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _left(sweep: Sweep, at: Mapping[str, float] | None, *taken: str | None) -> list[Axis]:
    """The axes that are neither named nor fixed, the longest first."""
    if not isinstance(sweep, Sweep) or sweep.dims != tuple(sweep.axes):
        raise TypeError("the figure needs a result of sweep that holds every cell, without keep=")
    left = [a for a in sweep._grid.axes if a.name not in (*taken, *(at or ())) and len(a) > 1]
    return sorted(left, key=len, reverse=True)


def _view(
    sweep: Sweep, names: list[Any], at: Mapping[str, float] | None
) -> tuple[list[Axis], np.ndarray]:
    """The axes that are shown, and the bounds over them in that order."""
    axes, table, at = {axis.name: axis for axis in sweep._grid.axes}, sweep.values, at or {}
    if None in names or len({*names, *at}) < len(names) + len(at):
        raise ValueError(f"the figure needs {len(names)} different axes that are not held fixed")
    for name in (*names, *at):
        one_of("an axis", name, axes)
    for k, (name, axis) in enumerate(axes.items()):
        if name in at:
            if not (matches := np.isclose(axis.labels, at[name], rtol=1e-6, atol=0)).any():
                raise ValueError(f"the axis {name!r} has no entry {at[name]!r}: see {axis.labels}")
            table = table.take([int(matches.argmax())], axis=k)
        elif name not in names:
            if axis.kind not in MINIMISED and len(axis) > 1:
                raise ValueError(f"show the axis {name!r}, or fix it, as in at={{{name!r}: …}}")
            table = np.fmin.reduce(table, axis=k, keepdims=True)
    table = np.moveaxis(table, [[*axes].index(name) for name in names], range(len(names)))
    return [axes[name] for name in names], table.reshape(table.shape[: len(names)])


def _best(shown: list[Axis], table: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first of the lowest cells in each slice."""
    free = tuple(k for k, axis in enumerate(shown) if axis.kind in MINIMISED)
    cells = np.argwhere(table == np.fmin.reduce(table, axis=free, keepdims=True))
    first = {tuple(np.delete(cell, free)): cell for cell in cells[::-1]}
    return tuple(np.array([*first.values()], int).reshape(-1, table.ndim).T)


def _caption(values: np.ndarray) -> str:
    return f"best: {digits(values[0], up=True)}" if len(values) == 1 else "best"


def _name(axis: Axis) -> str:
    name = "δ" if axis.kind == "delta" else _canvas.literal(axis.name).lstrip("_")
    return name if axis.labels is axis.values else f"{name} (position)"


def _title(at: Mapping[str, float] | None) -> str:
    fixed = ((("δ" if k == "delta" else k), v) for k, v in (at or {}).items())
    return _canvas.literal(", ".join(f"{name} = {value:.4g}" for name, value in fixed))


def _spacing(axis: Axis) -> str:
    """The scale on which these entries lie more evenly."""
    places = np.unique(axis.labels).astype(float)
    if axis.kind == "delta":
        return "log"
    if len(places) < 3 or _canvas.scale(places, 8) == "linear":
        return "linear"
    linear, log = (np.std(gaps) / np.mean(gaps) for gaps in np.diff([places, np.log(places)]))
    return "log" if log < linear else "linear"


def _edges(axis: Axis) -> np.ndarray:
    """The borders of cells that are centred on these entries."""
    is_log, places = _spacing(axis) == "log", axis.labels
    x = np.sort(np.log(places) if is_log else places.astype(float))
    wider = np.pad(x, 1, "reflect", reflect_type="odd") if len(x) > 1 else x + np.arange(-1, 2)
    edges = (wider[1:] + wider[:-1]) / 2
    return np.exp(edges) if is_log else edges

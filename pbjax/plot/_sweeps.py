"""Curves and heat maps of a sweep."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, LogLocator

from pbjax._numerics.checks import one_of
from pbjax._numerics.rounding import digits
from pbjax.plot._results import axes_or_new, literal, scale_for
from pbjax.sweeps import Sweep
from pbjax.sweeps._grid import COMPETING, Axis

_QUANTITY = {"upper": "bound", "lower": "lower bound"}
_MOST_LABELS = 8  # in a legend, of curves whose colours show their order
_STAR: dict[str, Any] = {"markersize": 14, "color": "crimson", "markeredgecolor": "white"}


def curves(
    sweep: Sweep,
    x: str | None = None,
    *,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    mean_over: str | None = None,
    labels: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the bound along one axis, with a star on the best cell of each δ and entry of `over`.

    Along axes of posteriors, priors and choices that are not shown, the best cell is taken.

    Args:
        sweep: A result that holds every cell.
        x: The axis to draw along. By default it is the longest.
        by: An axis with one curve for each entry. By default it is δ or `over`, if one is left.
        at: An entry or its name for each axis that is held fixed, such as `{"delta": 0.05}`.
        mean_over: An axis of repetitions, such as seeds. Each curve is their mean, in a band of one
            standard deviation, with a gap where any of them failed. A mean gets no star.
        labels: The legend's text for each curve, or a string for the only one. Labelled curves take
            the next colours of `ax`, so that several sweeps can share it.
        ax: Where to draw.
    """
    left = _unnamed_axes(sweep, at, x, by, mean_over)
    if x is None and left:
        x = left.pop(0).name
    if by is None:
        by = next((axis.name for axis in left if axis.kind not in COMPETING), None)
    names = [x, *(name for name in (by, mean_over) if name is not None)]
    shown, table, title = _view(sweep, names, at)
    if mean_over is not None and shown.pop().kind == "delta":
        raise ValueError("mean_over needs an axis of repetitions, such as seeds, and not delta")
    runs = table.reshape(len(shown[0]), 1 if by is None else len(shown[1]), -1)
    texts = _legend_texts(None if by is None else shown[1], labels)
    is_ordered = labels is None and (by is None or shown[1].names is None)

    ax, places = axes_or_new(ax), _places(shown[0])
    order, marker = np.argsort(places), "." if len(places) < 25 else None
    for k, text in enumerate(texts):
        shade = mpl.colormaps["viridis"](0.85 * k / max(1, len(texts) - 1))
        mean, colour = runs[order, k].mean(axis=-1), shade if is_ordered else None
        (line,) = ax.plot(places[order], mean, color=colour, marker=marker, label=text)
        if runs.shape[-1] > 1:
            with np.errstate(invalid="ignore"):  # an infinite bound has no band
                spread = runs[order, k].std(axis=-1, ddof=1)
            band: dict[str, Any] = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
            ax.fill_between(places[order], mean - spread, mean + spread, **band)
    if mean_over is None:
        _mark_best(ax, sweep, shown, table, heights=table)
    averaged = "" if mean_over is None else f", mean ± s.d. over {literal(mean_over)}"
    ax.set(ylabel=_QUANTITY[sweep.side] + averaged, yscale=scale_for(table, 20), title=title)
    _set_up(ax, "x", shown[0])
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def heat_map(
    sweep: Sweep,
    x: str | None = None,
    y: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the bound over two axes, with a star on the best cell. Cells that failed are grey.

    Args:
        sweep: A result that holds every cell.
        x: The axis across. By default it is the longest.
        y: The axis upward. By default it is the next longest.
        at: An entry for each axis that is held fixed. Along others the best is taken.
        ax: Where to draw.
    """
    left = [axis.name for axis in _unnamed_axes(sweep, at, x, y)]
    names = [left.pop(0) if name is None and left else name for name in (x, y)]
    shown, table, title = _view(sweep, names, at)
    ax, (across, upward) = axes_or_new(ax), map(_places, shown)
    ordered = table[np.ix_(np.argsort(across), np.argsort(upward))]
    bright_is_best = mpl.colormaps["viridis_r" if sweep.side == "upper" else "viridis"]
    colours, norm = bright_is_best.with_extremes(bad="0.8"), scale_for(table, 3)
    mesh = ax.pcolormesh(*map(_edges, shown), ordered.T, cmap=colours, norm=norm, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, label=_QUANTITY[sweep.side])
    if norm == "log":
        bar.ax.yaxis.set_major_formatter("{x:g}")
        bar.ax.yaxis.set_minor_formatter(_Decimal(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
    if _mark_best(ax, sweep, shown, table, heights=np.broadcast_to(upward, table.shape)):
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    _set_up(ax, "x", shown[0])
    _set_up(ax, "y", shown[1])
    ax.set_title(title, loc="left")
    return ax


class _Decimal(LogFormatter):
    """Writes 0.2 in place of 2 × 10⁻¹, on the ticks that a logarithmic scale labels."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _unnamed_axes(sweep: Sweep, at: Mapping[str, Any] | None, *taken: str | None) -> list[Axis]:
    """The sweep's axes of several entries that are not in `at` or `taken`, the longest first."""
    if not isinstance(sweep, Sweep) or sweep.dims != tuple(sweep.axes):
        raise TypeError("the figure needs a result of sweep that holds every cell, without keep=")
    left = [a for a in sweep._grid.axes if a.name not in (*taken, *(at or ())) and len(a) > 1]
    return sorted(left, key=len, reverse=True)


def _view(
    sweep: Sweep, names: list[Any], at: Mapping[str, Any] | None
) -> tuple[list[Axis], np.ndarray, str]:
    """Reduce a sweep to the named axes. Return those, the bounds over them, and a title."""
    axes, table, at = {axis.name: axis for axis in sweep._grid.axes}, sweep.values, at or {}
    if None in names or len({*names, *at}) < len(names) + len(at):
        raise ValueError(f"the figure needs {len(names)} different axes that are not held fixed")
    for name in (*names, *at):
        one_of("an axis", name, axes)
    fixed = {name: _position(axes[name], entry) for name, entry in at.items()}
    title = ", ".join(_entry_text(axes[name], position) for name, position in fixed.items())
    for k, (name, axis) in enumerate(axes.items()):
        if name in at:
            table = table.take([fixed[name]], axis=k)
        elif name not in names:
            if axis.kind not in COMPETING and len(axis) > 1:
                raise ValueError(f"show the axis {name!r}, or fix it, as in at={{{name!r}: …}}")
            table = sweep._better.reduce(table, axis=k, keepdims=True)
    table = np.moveaxis(table, [[*axes].index(name) for name in names], range(len(names)))
    return [axes[name] for name in names], table.reshape(table.shape[: len(names)]), title


def _position(axis: Axis, entry: Any) -> int:
    """The position of the entry that is this number, name or object."""
    if axis.names is None:
        is_number = isinstance(entry, numbers.Real) or getattr(entry, "shape", None) == ()
        matches = np.isclose(axis.labels, entry if is_number else np.nan, rtol=1e-6, atol=0)
    elif isinstance(entry, str):
        matches = axis.labels == entry
    else:
        is_plain = entry is None or isinstance(entry, numbers.Real | tuple)
        matches = np.array([x is entry or (is_plain and x == entry) for x in axis.values.tolist()])
    if not matches.any():
        raise ValueError(f"the axis {axis.name!r} has no entry {entry!r}: see {axis.labels}")
    return int(matches.argmax())


def _mark_best(ax: Axes, sweep: Sweep, shown: list[Axis], table: Any, heights: Any) -> bool:
    """Star the best cell for each δ and `over`. Return whether any shown axis is optimised over."""
    if competing := tuple(k for k, axis in enumerate(shown) if axis.kind in COMPETING):
        cells = np.argwhere(table == sweep._better.reduce(table, competing, keepdims=True))
        first = {tuple(np.delete(cell, competing)): cell for cell in cells[::-1]}
        best = tuple(np.array([*first.values()], int).reshape(-1, table.ndim).T)
        value = f": {digits(table[best][0], up=sweep.side == 'upper')}" if len(first) == 1 else ""
        x, y = _places(shown[0])[best[0]], heights[best]
        ax.plot(x, y, "*", label=f"best{value}", clip_on=False, zorder=3, **_STAR)
    return bool(competing)


def _legend_texts(by: Axis | None, labels: str | Sequence[str] | None) -> list[str | None]:
    """The legend's text for each curve. Of many along a numeric axis, only a few get one."""
    count = 1 if by is None else len(by)
    if labels is not None:
        given = [labels] if isinstance(labels, str) else [*labels]
        if len(given) != count:
            raise ValueError(f"labels needs one text for each of {count} curves, got {len(given)}")
        return [literal(text).lstrip("_") for text in given]  # a legend would hide "_a"
    if by is None:
        return [None]
    listed = range(count) if by.names else np.linspace(0, count - 1, _MOST_LABELS).round()
    return [_entry_text(by, k) if k in listed else None for k in range(count)]


def _name(axis: Axis) -> str:
    name = "δ" if axis.kind == "delta" else literal(axis.name).lstrip("_")
    return name if axis.is_numeric or axis.names else f"{name} (position)"


def _entry_text(axis: Axis, position: int) -> str:
    label = axis.names[position] if axis.names else f"{axis.labels[position]:.4g}"
    return f"{_name(axis)} = {literal(label)}"


def _places(axis: Axis) -> np.ndarray:
    """The plot coordinates of a sweep axis's entries: their values, or 0, 1, 2, … if named."""
    return np.arange(len(axis)) if axis.names else axis.labels


def _set_up(ax: Axes, direction: str, axis: Axis) -> None:
    """Give the figure's "x" or "y" the name, the scale and any named ticks of a sweep's axis."""
    ax.set(**{f"{direction}label": _name(axis), f"{direction}scale": _spacing(axis)})
    ticks = ax.xaxis if direction == "x" else ax.yaxis
    if axis.names:
        ticks.set_ticks(_places(axis), [*map(literal, axis.names)])
    elif _spacing(axis) == "log" and scale_for(axis.labels, 100) == "linear":
        # Within two decades matplotlib labels minor ticks, as powers of ten that run together.
        ticks.set_major_formatter("{x:g}")
        ticks.set_minor_locator(LogLocator(subs=(2, 5)))
        ticks.set_minor_formatter("{x:g}")


def _spacing(axis: Axis) -> str:
    """Choose "log" or "linear", whichever spaces an axis's entries more evenly. δ is "log"."""
    places = np.unique(_places(axis)).astype(float)
    if axis.kind == "delta":
        return "log"
    if len(places) < 3 or scale_for(places, 8) == "linear":
        return "linear"
    linear, log = (np.std(gaps) / np.mean(gaps) for gaps in np.diff([places, np.log(places)]))
    return "log" if log < linear else "linear"


def _edges(axis: Axis) -> np.ndarray:
    """The edges of the heat map's cells along a sweep axis, halfway between its entries."""
    is_log, places = _spacing(axis) == "log", _places(axis)
    x = np.sort(np.log(places) if is_log else places.astype(float))
    wider = np.pad(x, 1, "reflect", reflect_type="odd") if len(x) > 1 else x + np.arange(-1, 2)
    edges = (wider[1:] + wider[:-1]) / 2
    return np.exp(edges) if is_log else edges

"""Figures of sweeps, training runs, certificates and clusterings. They need the extra `plot`.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

import numbers
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pbjax._numerics.checks import one_of
from pbjax._numerics.rounding import digits
from pbjax._rows import column
from pbjax.certificates import Certificate
from pbjax.certificates._display import corrected_risk
from pbjax.certificates._record import is_bounded
from pbjax.certificates._theorems import THEOREMS
from pbjax.optimize import Fit
from pbjax.sweeps import Sweep
from pbjax.sweeps._grid import COMPETING, Axis

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import BoundaryNorm, Normalize
    from matplotlib.ticker import LogFormatter, LogLocator, MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pbjax.plot needs matplotlib: install it, or pbjax's plot extra", name="matplotlib"
    ) from error

__all__ = ["certificate", "curves", "heat_map", "reordered", "trace"]

_COLOURS = {"empirical risk": "C0", "sampling": "C2", "complexity": "C1", "from Gibbs": "C4"}
_MOST_PIXELS, _MOST_NAMES, _MOST_LINES = 256, 30, 60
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
        shade = plt.colormaps["viridis"](0.85 * k / max(1, len(texts) - 1))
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
    bright_is_best = plt.colormaps["viridis_r" if sweep.side == "upper" else "viridis"]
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


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the objective of each training run by step, coloured by how the run ended.

    Args:
        fit: What `minimize` returned, for one run or for many under `vmap` or `sweep`.
        ax: Where to draw.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"trace needs what minimize returns, got {type(fit).__name__}")
    ax, statuses = axes_or_new(ax), np.ravel(fit.status)
    traces = np.reshape(fit.trace, (len(statuses), -1))
    for k, (status, runs) in enumerate(zip(*np.unique(statuses, return_counts=True), strict=True)):
        label: str | None = f"{status} ({runs})" if len(statuses) > 1 else status
        for values in traces[statuses == status]:
            end = np.flatnonzero(np.isfinite(values))[-1:].tolist()
            style = {"marker": "o", "markersize": 4, "alpha": max(0.25, runs**-0.25)}
            ax.plot(values[: sum(end) + 1], color=f"C{k}", label=label, markevery=end, **style)
            label = None
    ax.set(xlabel="step", ylabel="objective", yscale=scale_for(traces, 20))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def certificate(
    certificates: Certificate | Mapping[str, Certificate], *, ax: Axes | None = None
) -> Axes:
    """Draw an upper bound as a bar, divided into its parts.

    The parts are the empirical risk; the correction if it was sampled; the complexity, which is all
    that the theorem adds; and the step from a Gibbs predictor to another, if there is one.

    Args:
        certificates: One, or several by name.
        ax: Where to draw.
    """
    named = dict(certificates) if isinstance(certificates, Mapping) else {"": certificates}
    if not named or not all(isinstance(c, Certificate) for c in named.values()):
        raise TypeError("certificate needs a Certificate, or a dictionary of them by name")
    if any(c.side != "upper" for c in named.values()):
        raise ValueError("only an upper bound is a sum of parts")
    for c in named.values():
        if not is_bounded(c.loss_range) or getattr(THEOREMS.get(c.theorem), "risk_name", None):
            raise ValueError(f"a bar shows a bound on a mean in a finite range, unlike {c.theorem}")
    ax, legend = axes_or_new(ax, 1.3 + 0.45 * len(named)), {}
    for row, c in enumerate(named.values()):
        corrected = corrected_risk(c)
        gibbs = max(corrected, c.bound / c.factor)
        ends = np.minimum([c.loss_range[0], c.empirical_risk, corrected, gibbs, c.bound], c.bound)
        for (part, colour), (low, high) in zip(_COLOURS.items(), pairwise(ends), strict=True):
            if high > low:
                legend[part] = ax.barh(row, high - low, 0.6, low, color=colour, label=part)
        text = digits(c.bound, up=True) + (" (vacuous)" if c.vacuous else "")
        ax.annotate(text, (c.bound, row), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(named)), [*map(literal, named)])
    ax.tick_params(left=False)
    quantities = literal(", ".join(dict.fromkeys(c.quantity for c in named.values())))
    ax.set(xlabel=f"bound on the {quantities}", ylim=(len(named) - 0.5, -0.5))
    left = min(c.loss_range[0] for c in named.values())
    ax.set_xlim(left, left + 1.25 * (max(c.bound for c in named.values()) - left))
    parts = [legend[part] for part in _COLOURS if part in legend]
    ax.legend(handles=parts, frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def reordered(model: Any, pairs: Any, ratings: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a table's observed entries, with the items sorted into their likeliest clusters.

    In a large table a pixel covers many entries, and shows their mean, or under the 0/1 loss their
    commonest label. Entries of items that the model never saw are left out.

    Args:
        model: A fitted `CoClustering` with two axes, or a `GraphClustering`.
        pairs: The entries' identifiers.
        ratings: Their values.
        ax: Where to draw.
    """
    if getattr(getattr(model, "cells_", None), "ndim", 0) != 3:
        raise TypeError("reordered needs a fitted CoClustering of two axes, or a GraphClustering")
    places, scale = model._places(pairs)[0], model._trained.predictor.scale
    values = scale.values(column("ratings", ratings, len(places)))
    places, values = places[known := (places >= 0).all(axis=1)], values[known]
    if not getattr(model, "directed", True):
        places, values = np.vstack([places, places[:, ::-1]]), np.tile(values, 2)

    ax, pixels, sizes = axes_or_new(ax, 5.0), [], []
    for axis, (ticks, line) in enumerate([(ax.yaxis, ax.axhline), (ax.xaxis, ax.axvline)]):
        side = axis % len(model.items_)
        order, borders = _sorted(model.assignments_[side], places[:, side], values)
        sizes.append(min(len(order), _MOST_PIXELS))
        pixels.append(np.argsort(order)[places[:, axis]] * sizes[-1] // len(order))
        for border in borders if len(borders) < _MOST_LINES else ():
            line(border, color="black", linewidth=0.6)
        if len(order) <= _MOST_NAMES:
            names = [literal(name)[:24] for name in model.items_[side][order]]
            ticks.set_ticks(np.arange(len(order)) + 0.5, names, rotation=90 * axis)

    flat, area = np.ravel_multi_index(pixels, sizes), sizes[0] * sizes[1]
    counts, labels = np.bincount(flat, minlength=area), scale.labels
    if scale.power:
        means = np.bincount(flat, values, area) / np.maximum(1, counts)
        shown, norm = labels[0] + (labels[-1] - labels[0]) * means, Normalize(labels[0], labels[-1])
    else:
        shown = np.argmax([np.bincount(flat[values == k], None, area) for k in scale.knots], axis=0)
        norm = BoundaryNorm(np.arange(len(labels) + 1) - 0.5, plt.colormaps["viridis"].N)
    extent = (0, len(model.items_[-1]), len(model.items_[0]), 0)
    image = np.where(counts > 0, shown, np.nan).reshape(sizes)
    drawn = ax.imshow(image, "viridis", norm, aspect="auto", interpolation="nearest", extent=extent)
    bar = ax.figure.colorbar(drawn, ax=ax, label=literal(getattr(ratings, "name", "rating")))
    if not scale.power:
        bar.set_ticks(range(len(labels)), labels=[*map(literal, labels)])
    rows, columns = map(literal, getattr(pairs, "columns", ("rows", "columns")))
    ax.set(ylabel=f"{rows}, by cluster", xlabel=f"{columns}, by cluster")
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


def _sorted(
    assignments: np.ndarray, items: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Order the items by their cluster's mean value, then their own, and find the borders."""

    def means(groups: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(groups, values, size) / np.maximum(1, np.bincount(groups, None, size))

    clusters, (n, k) = assignments.argmax(axis=1), assignments.shape
    order = np.lexsort((-means(items, n), clusters, -means(clusters[items], k)[clusters]))
    return order, 1 + np.flatnonzero(np.diff(clusters[order]))


def axes_or_new(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        ax = plt.subplots(figsize=(6.8, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """Escape a user's text, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def scale_for(values: np.ndarray, span: float) -> str:
    """Choose "log" for positive values that differ by more than a factor `span`, else "linear"."""
    finite = values[np.isfinite(values)]
    return "log" if finite.size and 0 < span * finite.min() < finite.max() else "linear"

"""A table with its rows and columns sorted by cluster."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, Normalize

from pbjax._rows import column
from pbjax.plot import _canvas

_MOST_PIXELS, _MOST_NAMES, _MOST_LINES = 256, 30, 60


def reordered(model: Any, pairs: Any, ratings: Any, *, ax: Axes | None = None) -> Axes:
    """The observed entries, with each item in its likeliest cluster and lines between clusters.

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

    ax, pixels, sizes = _canvas.axes(ax, 5.0), [], []
    for axis, (ticks, line) in enumerate([(ax.yaxis, ax.axhline), (ax.xaxis, ax.axvline)]):
        side = axis % len(model.items_)
        order, borders = _sorted(model.assignments_[side], places[:, side], values)
        sizes.append(min(len(order), _MOST_PIXELS))
        pixels.append(np.argsort(order)[places[:, axis]] * sizes[-1] // len(order))
        for border in borders if len(borders) < _MOST_LINES else ():
            line(border, color="black", linewidth=0.6)
        if len(order) <= _MOST_NAMES:
            names = [_canvas.literal(name)[:24] for name in model.items_[side][order]]
            ticks.set_ticks(np.arange(len(order)) + 0.5, names, rotation=90 * axis)

    flat, area = np.ravel_multi_index(pixels, sizes), sizes[0] * sizes[1]
    counts, labels = np.bincount(flat, minlength=area), scale.labels
    if scale.power:
        means = np.bincount(flat, values, area) / np.maximum(1, counts)
        shown, norm = labels[0] + (labels[-1] - labels[0]) * means, Normalize(labels[0], labels[-1])
    else:
        shown = np.argmax([np.bincount(flat[values == k], None, area) for k in scale.knots], axis=0)
        norm = BoundaryNorm(np.arange(len(labels) + 1) - 0.5, colormaps["viridis"].N)
    extent = (0, len(model.items_[-1]), len(model.items_[0]), 0)
    image = np.where(counts > 0, shown, np.nan).reshape(sizes)
    drawn = ax.imshow(image, "viridis", norm, aspect="auto", interpolation="nearest", extent=extent)
    bar = ax.figure.colorbar(
        drawn, ax=ax, label=_canvas.literal(getattr(ratings, "name", "rating"))
    )
    if not scale.power:
        bar.set_ticks(range(len(labels)), labels=[*map(_canvas.literal, labels)])
    rows, columns = map(_canvas.literal, getattr(pairs, "columns", ("rows", "columns")))
    ax.set(ylabel=f"{rows}, by cluster", xlabel=f"{columns}, by cluster")
    return ax


def _sorted(
    assignments: np.ndarray, items: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The items by their cluster's mean value and then their own, and where new clusters begin."""

    def means(groups: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(groups, values, size) / np.maximum(1, np.bincount(groups, None, size))

    clusters, (n, k) = assignments.argmax(axis=1), assignments.shape
    order = np.lexsort((-means(items, n), clusters, -means(clusters[items], k)[clusters]))
    return order, 1 + np.flatnonzero(np.diff(clusters[order]))

"""The objective over the steps of a training."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pbjax.optimize import Fit
from pbjax.plot import _canvas


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """One line for each run, coloured by how it ended, with a dot at its end.

    Args:
        fit: What `minimize` returned, for one run or for many under `vmap` or `sweep`.
        ax: Where to draw.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"trace needs what minimize returns, got {type(fit).__name__}")
    ax, statuses = _canvas.axes(ax), np.ravel(fit.status)
    traces = np.reshape(fit.trace, (len(statuses), -1))
    for k, (status, runs) in enumerate(zip(*np.unique(statuses, return_counts=True), strict=True)):
        label: str | None = f"{status} ({runs})" if len(statuses) > 1 else status
        for values in traces[statuses == status]:
            end = np.flatnonzero(np.isfinite(values))[-1:].tolist()
            style = {"marker": "o", "markersize": 4, "alpha": max(0.25, runs**-0.25)}
            ax.plot(values[: sum(end) + 1], color=f"C{k}", label=label, markevery=end, **style)
            label = None
    ax.set(xlabel="step", ylabel="objective", yscale=_canvas.scale(traces, 20))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax

"""The check that an axis of `posteriors` changes nothing else, so that choosing along it is free.

One event covers every posterior, but only for one loss, sample, prior and inequality. A problem is
therefore measured once more, on an abstract posterior. That program is never run: it must read
nothing that depends on a traced free axis, and be the same for every entry of a static one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._jaxpr.compilation import Structure
from pbjax._jaxpr.digests import digest
from pbjax._jaxpr.programs import Program
from pbjax._numerics import trees
from pbjax._numerics.checks import is_traced
from pbjax.certificates._claim import Measurement
from pbjax.sweeps._grid import Grid, Subgrid

_REMEDY = "so picking is not free: move that axis from posteriors to choices, or to priors"


class FreeAxes:
    """Compares each subgrid with the first that differs from it only along free axes."""

    def __init__(self, grid: Grid) -> None:
        self._free = {
            k: a for k, a in enumerate(grid.axes) if a.kind == "posteriors" and len(a) > 1
        }
        self._has_static = any(axis.static is not None for axis in self._free.values())
        self._posteriors: dict[tuple[int, ...], _AbstractPosterior] = {}
        self._events: dict[tuple[int, ...], tuple[Subgrid, Any]] = {}

    def event(
        self, subgrid: Subgrid, of_terms: Any, measurement: Measurement | None, posterior: Any
    ) -> tuple[Any, list[Any]]:
        """Inside a cell's trace, all that no free axis may change: what is known, and tracers."""
        if not self._free:
            return None, []
        values, given = of_terms or (None, {})
        if measurement and measurement._of_posterior:
            own = _AbstractPosterior(posterior)
            first = self._posteriors.setdefault(self._group(subgrid), own)
            try:
                steps, constants, read = first.traced(measurement._of_posterior).part(slice(None))
            except jax.errors.UnexpectedTracerError:
                raise TypeError("make the problem outside jit: sweep compiles fn itself") from None
            except Exception as error:
                if first is own:
                    raise
                raise ValueError(
                    f"the loss or the prior does not suit the other cells' posteriors, {_REMEDY}"
                ) from error
            # A prior that is broadcast is another one for hypotheses of another shape.
            shapes = own.shapes_of_draw() if self._has_static else None
            values, given = (values, Structure(steps), read, shapes), (given, constants)
        leaves, structure = jax.tree.flatten(given)
        known = [None if is_traced(x) else self._identity(x) for x in leaves]
        return (values, structure, known), [x for x in leaves if is_traced(x)]

    def require(self, subgrid: Subgrid, event: Any, cell: Program, widths: Sequence[int]) -> None:
        """Raise if a free axis changes the event.

        Args:
            cell: Its result is a pair, whose second part holds the event's tracers.
            widths: The number of its inputs from each axis.
        """
        if not self._free:
            return
        steps, constants, read = cell.part(slice(len(jax.tree.leaves(cell.result[0])), None))
        dimensions = np.repeat(range(len(widths)), widths)[read]
        if names := [axis.name for k, axis in self._free.items() if k in dimensions]:
            raise ValueError(
                f"the loss, the rows, the prior or the bound depend on {names[0]!r}, or on the "
                f"key, {_REMEDY}"
            )
        event = event, Structure(steps), [*map(self._identity, constants)], read
        other, first = self._events.setdefault(self._group(subgrid), (subgrid, event))
        if first != event:
            raise ValueError(
                f"the cells with {other} and with {subgrid} differ in their loss, rows, prior, "
                f"bound or choices, {_REMEDY}. A bound that is defined inside fn is new in each"
            )

    def _group(self, subgrid: Subgrid) -> tuple[int, ...]:
        return tuple(position for k, position in subgrid.fixed.items() if k not in self._free)

    def _identity(self, x: Any) -> Any:
        """What is equal for equal values. Only static axes need it."""
        is_array = isinstance(x, jax.Array | np.ndarray)
        return (digest([x]) if is_array else x) if self._has_static else None


class _AbstractPosterior:
    """A posterior without the values of its traced and floating-point leaves."""

    def __init__(self, posterior: Any) -> None:
        leaves, self._layout = trees.flatten(posterior)
        pairs = enumerate(zip(leaves, self._layout.are_floating(leaves), strict=True))
        self._blanks = {
            k: jax.eval_shape(jnp.asarray, x)
            for k, (x, is_float) in pairs
            if is_float or is_traced(x)
        }
        self._leaves = [self._blanks.get(k, x) for k, x in enumerate(leaves)]

    def traced(self, fn: Any) -> Program:
        """The program of a function of this posterior."""

        def of_leaves(given: dict[int, Any]) -> Any:
            return fn(self._layout.build([given.get(k, x) for k, x in enumerate(self._leaves)]))

        return Program.of(of_leaves, self._blanks)

    def shapes_of_draw(self) -> list[tuple[int, ...]]:
        """Those of the arrays in a hypothesis, if it can draw any."""

        def arrays(posterior: Any) -> list[Any]:
            drawn = posterior.sample(jax.random.key(0)) if hasattr(posterior, "sample") else None
            return [x for x in jax.tree.leaves(drawn) if is_traced(x)]

        return [x.shape for x in self.traced(arrays).result]

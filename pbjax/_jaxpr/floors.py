"""A floor under the values of many cells of a sweep, for about the price of one of them.

A bound grows with the KL. So if the KL is all that changes along some axes, no cell along them lies
below the bound at their least KL. A cell's program tags each number that its value grows with.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from pbjax._jaxpr import programs, tags
from pbjax._jaxpr.grids import CellProgram, Dimensions, SharedWork
from pbjax._jaxpr.programs import Step

_TAG = "pbjax.increasing"


def tag_as_increasing(x: Any) -> Array:
    """`x`, with the promise that the cell's value grows with it.

    If any `x` makes the value NaN, then a NaN `x` or the least `x` must do so too.
    """
    return tags.tagged(x, _TAG)


@dataclasses.dataclass(frozen=True, eq=False)
class FloorProgram(CellProgram):
    """Gives a block's floors in place of its values. Its own steps end at the tagged variables.

    Attributes:
        spanned: The dimensions that one floor covers. The floors have the length 1 along them.
    """

    spanned: Dimensions
    _tagged: list[core.Var]
    _handed: list[core.Var]  # all that the remaining steps read, the tagged variables included
    _remainder: CellProgram

    @classmethod
    def under(cls, cell: CellProgram, competing: Sequence[int]) -> "FloorProgram | None":
        """The floors along those competing dimensions that allow one, if there are any."""
        value, tagged = cell._results[0], tags.variables_with_tag(cell._jaxpr, _TAG)
        before: list[Step] = []
        after: list[Step] = []
        reached = set(tagged)
        for step in programs.steps_needed_for([value], cell._steps):
            if reached.isdisjoint(programs.operands([step])):
                before.append(step)
            else:
                after.append(step)
                reached.update(step.outvars)
        made = {v for step in after for v in step.outvars}
        handed = [v for v in programs.operands(after) if v not in made]
        of_handed = {v: cell._dimensions.get(v, frozenset()) for v in handed}
        spanned = frozenset(competing).difference(*(of_handed[v] for v in set(handed) - {*tagged}))
        if not (after and spanned):
            return None
        reduced = programs.find_sources(after, {v: d - spanned for v, d in of_handed.items()})
        remainder = dataclasses.replace(cell, _steps=after, _dimensions=reduced)
        fields = {field.name: getattr(cell, field.name) for field in dataclasses.fields(cell)}
        fields |= {"_steps": before, "_tagged": tagged, "_handed": handed, "_remainder": remainder}
        return cls(**fields, spanned=spanned)

    @property
    def recorded_bytes(self) -> int:
        return 0

    def on_block(
        self,
        constants: Sequence[Any],
        inputs: Any,
        lengths: Mapping[int, int],
        shared: Sequence[tuple[SharedWork, list[Array], Array]],
    ) -> tuple[Array, list[Array], list[Array], list[list[Array]]]:
        known, rest = self._after_shared_work(constants, inputs, lengths, shared)
        least = {}
        for v in self._handed:
            own = {k: length for k, length in lengths.items() if k in self._dimensions.get(v, ())}
            (x,) = self._vmapped(programs.steps_needed_for([v], rest), [v], own, known)
            if v in self._tagged:
                axes = [j for j, k in enumerate(own) if k in self.spanned]
                # XLA's minimum of a large array can skip a NaN.
                x = jnp.where(jnp.isnan(x).any(axes), jnp.nan, x.min(axes))
            least[v] = x
        short = {k: 1 if k in self.spanned else length for k, length in lengths.items()}
        last = self._remainder
        (floors,) = last._vmapped(last._steps, last._results[:1], short, least)
        return floors, [], [], [[known[v] for v in work.results] for work, _, _ in shared]

    @property
    def _results(self) -> list[Any]:
        return self._handed

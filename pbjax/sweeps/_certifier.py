"""A winning cell's certificate, from statistics that are computed again in float64."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics import programs
from pbjax._numerics.checks import is_key
from pbjax._numerics.compilation import compiled
from pbjax._numerics.precision import widening
from pbjax._numerics.programs import Program
from pbjax.certificates import Certificate, certify
from pbjax.optimize.result import PARAMS_TAG
from pbjax.sweeps import _outputs
from pbjax.sweeps._cell import Cell, tagged
from pbjax.sweeps._grid import Grid

_NARROW = "Part of the risk or the KL is in float32, and its rounding is not covered."


def in_float64(
    fn: Callable[..., Any], grid: Grid, bound: Callable[..., Any], cell: Cell
) -> Program | Exception | None:
    """A cell's statistics and parameters in float64, or None if the sweep's own are.

    Call it during the sweep, so that a global which changes afterwards changes nothing.
    """
    if jax.enable_x64.value and not any(_is_narrow(x.aval) for x in cell.columns):
        return None

    def wide(*inputs: Any) -> tuple[dict[str, Any], Any]:
        output = fn(**grid.arguments(*inputs))
        return _outputs.statistics(output, bound), _outputs.params(output)

    try:
        with widening():
            return Program.of(wide, *_inputs(grid, [0] * len(grid.axes)))
    except Exception as error:  # The sweep's results must outlive a fault in this part of fn.
        return error


class Certifier:
    """Runs `fn` for one cell in float64. What `minimize` trained there is put in, not trained anew.

    Args:
        program: What `in_float64` gave.
        outputs: The outputs of the sweep's cells.
        trained: For the same cells, every leaf that `minimize` trained.
    """

    def __init__(
        self,
        program: Program | Exception | None,
        grid: Grid,
        bound: Callable[..., Any],
        outputs: Any,
        trained: Sequence[np.ndarray],
    ) -> None:
        self._program, self._grid, self._bound = program, grid, bound
        self._outputs, self._trained = outputs, trained

    def __call__(self, row: tuple[int, ...], position: Sequence[int]) -> tuple[Certificate, Any]:
        """The certificate and parameters of a cell, which is at `row` among the outputs."""
        output = jax.tree.map(lambda column: column[row], self._outputs)
        found, params = _outputs.statistics(output, self._bound), _outputs.params(output)
        is_narrow = False
        if isinstance(self._program, Exception):
            message = f"a certificate needs fn to run in float64, but there: {self._program}"
            raise TypeError(message) from self._program
        if self._program is not None:
            swept, (found, params, is_narrow) = found, self._again(self._program, row, position)
            _warn_if_apart(float(swept["kl"]), float(found["kl"]))
        is_narrow |= _is_narrow(found["risk"]) or _is_narrow(found["kl"])
        risk, kl, n = (found.pop(name) for name in ("risk", "kl", "n"))
        draws = found.pop("draws", None)
        bound = functools.partial(self._bound, **found) if found else self._bound
        certificate = certify(risk, kl, n, bound=bound, draws=draws, **self._grid.account(position))
        if is_narrow:
            remedy = "Let fn close over NumPy arrays of float64, and pass them to jitted helpers."
            warnings.warn(f"{_NARROW} {remedy}", RuntimeWarning, stacklevel=2)
            assumptions = (*certificate.assumptions, _NARROW)
            certificate = dataclasses.replace(certificate, assumptions=assumptions)
        return certificate, params

    def _again(self, program: Program, row: tuple[int, ...], position: Sequence[int]) -> Any:
        jaxpr, constants = programs.inlined(program.jaxpr)
        given, trained = tagged(jaxpr, PARAMS_TAG), [column[row] for column in self._trained]
        if [programs.type_of(v).shape for v in given] != [np.shape(leaf) for leaf in trained]:
            given, trained = [], []  # fn takes another path in float64, and so trains again
        steps = programs.leading_to(jaxpr.outvars, jaxpr.eqns, set(given))
        variables = [*jaxpr.constvars, *jaxpr.invars, *given]
        evaluate = programs.evaluator(jaxpr, steps, variables, jaxpr.outvars)
        with widening():
            rest = [
                *jax.tree.leaves(_inputs(self._grid, position)),
                *map(np.asarray, trained, (programs.type_of(v).dtype for v in given)),
            ]
            constants += programs.unpacked(program.constants, program.vectors)
            try:
                run, is_rounded = compiled(evaluate, *constants, *rest), False
            except TypeError:  # A jitted helper has kept its float32 copy of a float64 array.
                constants = [*map(_widened, constants)]
                run, is_rounded = compiled(evaluate, *constants, *rest), True
            leaves = [*map(np.asarray, run(*constants, *rest))]
        return *jax.tree.unflatten(jax.tree.structure(program.result), leaves), is_rounded


def _inputs(grid: Grid, position: Sequence[int]) -> Any:
    entries = [grid.entries(k, np.array(p), p + 1) for k, p in enumerate(position)]
    return jax.tree.map(_widened, (entries, grid.shared()))


def _is_narrow(x: Any) -> bool:
    return not is_key(x) and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype != np.float64


def _widened(x: Any) -> Any:
    return np.asarray(x, np.float64) if _is_narrow(x) else x


def _warn_if_apart(swept: float, again: float) -> None:
    if not math.isclose(swept, again, rel_tol=0.05, abs_tol=0.05):
        message = (
            f"the best cell's KL was {swept:.4g} in the sweep, but is {again:.4g} in float64, "
            "which the certificate uses. If fn draws its prior at random, give the draw a dtype"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)

"""The program of one cell of a sweep: evaluated on a block of cells, or run again in float64.

Every variable knows the dimensions of the grid that it depends on. That tells how much memory a
block needs, and which steps can be done once for an entry of an axis and shared among blocks.
"""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from pbjax._jaxpr import programs
from pbjax._jaxpr.compilation import Structure, compile_for, recall_or_build
from pbjax._jaxpr.programs import Program, Step, operands, size, sources_of, steps_needed_for
from pbjax._numerics.arrays import is_key
from pbjax._numerics.precision import is_narrow, widening

Dimensions = frozenset[int]
_Dependence = Mapping[core.Var, Dimensions]


class SharedWork(NamedTuple):
    """The equations that depend on one grid axis or none, and the results that others read."""

    dimensions: Dimensions
    steps: list[Step]
    results: list[core.Var]


@dataclasses.dataclass(frozen=True, eq=False)
class CellProgram:
    """The jaxpr of one cell of a sweep, with the grid axes that each variable depends on.

    Its first result is the cell's value, and the rest its output. It holds for any constants.

    Attributes:
        constants: The arrays that nested jitted functions close over. They are the first inputs.
        columns: What is recorded beside the value: each distinct output or trained array, once.
        output_columns: For each leaf of the output, its position in `columns`.
        trained_columns: For each leaf that a training run produced, its position in `columns`.
        codes: The status code of each training run outside a loop or branch.
        spanned: If the program bounds cells' values from below, the axes that one bound covers.
    """

    constants: list[Any]
    columns: list[Any]
    output_columns: list[int]
    trained_columns: list[int]
    codes: list[core.Var]
    _jaxpr: core.Jaxpr
    _vectors: int
    _dimensions: _Dependence
    _steps: list[Step]
    _floor_steps: Sequence[Step] = ()  # for floors, the steps after the tagged variables
    spanned: Dimensions = frozenset()

    @classmethod
    def of(
        cls, program: Program, dimensions: tuple[int, ...], *, records_trained: bool
    ) -> "CellProgram":
        """Build the `CellProgram` of `program`, or reuse a cached one of the same structure.

        Args:
            dimensions: Each argument leaf's grid axis. Leaves beyond these are common to all cells.
        """

        def analyse() -> CellProgram:
            jaxpr = (flat := program.flat()).jaxpr
            value, *output = jaxpr.outvars
            with_tag = functools.partial(programs.variables_with_tag, jaxpr)
            trained = with_tag(programs.TRAINED) if records_trained else []
            codes = with_tag(programs.STATUS)
            columns = list({id(x): x for x in [*output, *trained]}.values())
            column_of = {id(x): k for k, x in enumerate(columns)}
            marks = {v: frozenset([k]) for v, k in zip(flat.arguments, dimensions, strict=False)}
            return cls(
                constants=flat.constants[: len(flat.constants) - len(program.constants)],
                columns=columns,
                output_columns=[column_of[id(x)] for x in output],
                trained_columns=[column_of[id(x)] for x in trained],
                codes=codes,
                _jaxpr=jaxpr,
                _vectors=program.vectors,
                _dimensions=programs.find_sources(jaxpr.eqns, marks),
                _steps=steps_needed_for([value, *columns, *codes], jaxpr.eqns),
            )

        key = Structure(program.jaxpr), program.vectors, dimensions, records_trained
        return recall_or_build(key, analyse)

    def floors(self, competing: Sequence[int]) -> Self:
        """Build a program for a lower bound on many cells' values, at about the cost of one cell.

        A cell's value increases with certain tagged numbers, such as the KL. Along those of the
        axes `competing` that affect it only through these numbers, their minima bound it below.
        """
        tagged = programs.variables_with_tag(self._jaxpr, programs.INCREASING)
        steps = steps_needed_for(self._results[:1], self._steps)
        after = programs.steps_reading(tagged, steps)
        others = set(operands(after)).difference(tagged, *(step.outvars for step in after))
        spanned = frozenset(competing if after else ()) - sources_of(others, self._dimensions)
        later = set(map(id, after))
        before = [step for step in steps if id(step) not in later]
        return dataclasses.replace(
            self, columns=[], _steps=before, _floor_steps=after, spanned=spanned
        )

    @property
    def recorded_bytes(self) -> int:
        """The number of bytes that one cell's recorded results take."""
        return sum(map(size, self._results))

    @functools.cached_property
    def footprint(self) -> dict[Dimensions, int]:
        """Map each set of grid axes to the estimated peak bytes per combination of its entries."""
        peaks = _peak_bytes(self._steps, self._dimensions)
        return {dimensions: peak for dimensions, peak in peaks.items() if dimensions}

    @functools.cached_property
    def work(self) -> float:
        """About how many operations a cell takes, as `programs.work` counts them."""
        return programs.work(self._steps)

    def shared_work(self, dimensions: Dimensions) -> SharedWork:
        """Collect the equations that depend on exactly these grid axes, to reuse their results."""
        own = [step for step in self._steps if self._spanned_by(step) == dimensions]
        rest = [step for step in self._steps if self._spanned_by(step) != dimensions]
        wanted = {*operands([*rest, *self._floor_steps]), *programs.variables(self._results)}
        return SharedWork(dimensions, own, [v for step in own for v in step.outvars if v in wanted])

    def on_block(
        self,
        constants: Sequence[Any],
        inputs: Any,
        lengths: Mapping[int, int],
        shared: Sequence[tuple[SharedWork, list[Array], Array]],
    ) -> tuple[list[Array], list[list[Array]]]:
        """Evaluate a rectangular part (block) of a sweep's grid, inside a JAX trace.

        Args:
            constants: `self.constants`, followed by the constants of the cell's `Program`.
            inputs: The program's arguments. Those of an axis have its entries stacked.
            lengths: The block's length along each dimension, in the order that results are to have.
            shared: Each computation that blocks share, its earlier results, and whether to redo it.

        Returns:
            A list of the cells' values, recorded outputs and training status codes, and the results
            of `shared`. Lower bounds from `floors` have length 1 along the axes in `spanned`.
        """
        given = [*programs.unpack_constants(constants, self._vectors), *jax.tree.leaves(inputs)]
        known = dict(zip(self._jaxpr.invars, given, strict=True))
        for work, earlier, is_missing in shared:
            own = {k: length for k, length in lengths.items() if k in work.dimensions}
            anew = functools.partial(self._vmapped, work.steps, work.results, own, known)
            results = lax.cond(is_missing, anew, lambda earlier=earlier: earlier)
            known |= zip(work.results, results, strict=True)
        kept = [[known[v] for v in work.results] for work, _, _ in shared]
        done = [work.dimensions for work, _, _ in shared]
        steps = [step for step in self._steps if self._spanned_by(step) not in done]
        if self.spanned:
            made = {v for step in self._floor_steps for v in step.outvars}
            read = [v for v in operands(self._floor_steps) if v not in made]
            known = {v: self._least(v, steps, lengths, known) for v in read}
            lengths = {k: 1 if k in self.spanned else length for k, length in lengths.items()}
            steps = [*self._floor_steps]
        return self._vmapped(steps, self._results, lengths, known), kept

    @property
    def _results(self) -> list[Any]:
        return [self._jaxpr.outvars[0], *self.columns, *self.codes]

    def _spanned_by(self, step: Step) -> Dimensions:
        return sources_of(step.invars, self._dimensions)

    def _least(
        self, v: core.Var, steps: list[Step], lengths: Mapping[int, int], known: dict[core.Var, Any]
    ) -> Array:
        """Minimise `v` over the grid axes that one lower bound covers. Any NaN entry gives NaN."""
        own = {k: length for k, length in lengths.items() if k in self._dimensions.get(v, ())}
        (x,) = self._vmapped(steps_needed_for([v], steps), [v], own, known)
        if not (axes := [j for j, k in enumerate(own) if k in self.spanned]):
            return x
        # XLA's minimum of a large array can skip a NaN.
        return jnp.where(jnp.isnan(x).any(axes, keepdims=True), jnp.nan, x.min(axes, keepdims=True))

    def _vmapped(
        self,
        steps: list[Step],
        results: list[Any],
        lengths: Mapping[int, int],
        known: dict[core.Var, Any],
    ) -> list[Array]:
        """Run equations under one `vmap` per grid axis, batching only what depends on that axis."""
        needed = [v for v in programs.variables([*operands(steps), *results]) if v in known]
        work = programs.evaluator(self._jaxpr, steps, needed, results)
        for k, length in reversed([*lengths.items()]):
            axes = tuple(0 if k in self._dimensions.get(v, ()) else None for v in needed)
            work = jax.vmap(work, axes or None, axis_size=length)
        return [jnp.asarray(x) for x in work(*(known[v] for v in needed))]


def _peak_bytes(steps: Sequence[Step], dimensions: _Dependence) -> Counter[Dimensions]:
    """Estimate peak bytes before fusion, for each set of grid axes that arrays depend on."""
    last_use = {v: k for k, step in enumerate(steps) for v in operands([step])}
    freed: dict[float, Counter[Dimensions]] = defaultdict(Counter)
    alive: Counter[Dimensions] = Counter()
    for v in set(last_use).difference(*(step.outvars for step in steps)):
        alive[dimensions.get(v, frozenset())] += size(v)
    peaks = alive.copy()
    for k, step in enumerate(steps):
        for v in step.outvars:
            alive[dimensions[v]] += size(v)
            freed[last_use.get(v, math.inf)][dimensions[v]] += size(v)
        peaks |= alive
        for inner, own in _bodies(step, dimensions):
            peaks |= alive + _peak_bytes(inner.eqns, own)
        alive -= freed[k]
    return peaks


def _bodies(step: Step, dimensions: _Dependence) -> Iterator[tuple[core.Jaxpr, _Dependence]]:
    """Yield each jaxpr in a loop, branch or call, with the grid axes of each of its variables."""
    is_loop = step.primitive.name in ("while", "scan", "custom_vmap_call")
    carried = {v.aval for v in step.outvars[: step.params.get("num_carry")] if is_loop}
    # What a loop carries depends on all its operands.
    given = [sources_of(step.invars if x.aval in carried else [x], dimensions) for x in step.invars]
    for jaxpr in programs.programs_in(step):
        # A branch's index or a loop's condition comes first, so the last operands match.
        found = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))
        for part in jaxpr.eqns:
            found.update(dict.fromkeys(part.outvars, sources_of(part.invars, found)))
            # A call in a gradient returns the data that all cells share beside what differs
            # between them, so each of its results keeps its own dimensions.
            within = [*_bodies(part, found)] if len(part.outvars) > 1 else []
            if len(within) == 1 and len(within[0][0].outvars) == len(part.outvars):
                ((inner, own),) = within
                results = [sources_of([x], own) for x in inner.outvars]
                found.update(zip(part.outvars, results, strict=True))
        yield jaxpr, found


def tag_training(trained: Any, code: Array) -> tuple[Any, Array]:
    """Tag the parameters and the status code of a traced training run, for a sweep to find."""

    def tag(leaf: Array) -> Array:
        if is_key(leaf):  # what is tagged is kept in NumPy, which can hold only a key's bits
            bits = tag(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return programs.tagged(leaf, programs.TRAINED)

    return jax.tree.map(tag, trained), programs.tagged(code, programs.STATUS)


def widen_on_host(tree: Any) -> Any:
    """Convert a pytree's floating-point arrays of lower precision to NumPy float64."""
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if is_narrow(x) else x, tree)


def replay(program: Program, arguments: Any, trained: Sequence[np.ndarray]) -> Any:
    """Rerun a sweep's cell in float64, with the parameters `trained` in place of training again.

    Training is repeated if the result needs more than the parameters, such as the last value of the
    objective, since both must come from the same run. `program` must be traced in float64.
    """
    jaxpr = (flat := program.flat()).jaxpr
    given = programs.variables_with_tag(jaxpr, programs.TRAINED)
    steps = steps_needed_for(jaxpr.outvars, jaxpr.eqns, set(given))
    sources = set(operands(step for step in jaxpr.eqns if set(step.outvars) & set(given)))
    is_trained_anyway = any(sources.intersection(step.outvars) for step in steps)
    if is_trained_anyway or [programs.type_of(v).shape for v in given] != [*map(np.shape, trained)]:
        given, trained, steps = [], [], steps_needed_for(jaxpr.outvars, jaxpr.eqns)
    evaluate = programs.evaluator(jaxpr, steps, [*jaxpr.invars, *given], jaxpr.outvars)
    with widening():
        constants, dtypes = flat.one_by_one, [programs.type_of(v).dtype for v in given]
        inputs = [*jax.tree.leaves(arguments), *map(np.asarray, trained, dtypes)]
        try:
            run = compile_for(evaluate, *constants, *inputs)
        except TypeError:  # A jitted helper has kept its float32 copy of a float64 array.
            constants = widen_on_host(constants)
            run = compile_for(evaluate, *constants, *inputs)
        leaves = [*map(np.asarray, run(*constants, *inputs))]
    return jax.tree.unflatten(jax.tree.structure(program.result), leaves)

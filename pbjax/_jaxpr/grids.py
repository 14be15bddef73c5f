"""The program of one cell of a sweep, evaluated on a block of cells.

Every variable knows the dimensions of the grid that it depends on. That tells how much memory a
block needs, and which steps can be done once for an entry of an axis and shared among blocks.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from pbjax._jaxpr import programs
from pbjax._jaxpr.compilation import Structure, recall_or_build
from pbjax._jaxpr.memory import peak_bytes
from pbjax._jaxpr.programs import Program, Step
from pbjax._jaxpr.tags import variables_with_tag

Dimensions = frozenset[int]


@dataclasses.dataclass(frozen=True)
class SharedWork:
    """The steps that depend on one dimension alone, or on none, and what others need of them."""

    dimension: int | None
    steps: list[Step]
    results: list[core.Var]

    @property
    def dimensions(self) -> Dimensions:
        return _alone(self.dimension)

    @property
    def types(self) -> list[Any]:
        """The shape and dtype of each result, for one entry of the axis."""
        return [*map(programs.type_of, self.results)]

    @property
    def nbytes(self) -> int:
        """What the results take for one entry of the axis."""
        return sum(map(programs.size, self.results))


@dataclasses.dataclass(frozen=True, eq=False)
class CellProgram:
    """What follows from the structure of a cell's program, whatever numbers it closes over.

    The program's first result is the cell's value. The others are its output.

    Attributes:
        constants: Those that inlining brought out. They come before the program's own.
        output_columns: For each leaf of the output, the column that records it.
        trained_columns: The same for each leaf that a training produced.
    """

    constants: list[Any]
    output_columns: list[int]
    trained_columns: list[int]
    _jaxpr: core.Jaxpr
    _vectors: int
    _steps: list[Step]
    _dimensions: dict[core.Var, Dimensions]
    _columns: list[Any]
    _codes: list[core.Var]

    @classmethod
    def of(
        cls, program: Program, widths: Sequence[int], *, code_tag: str, trained_tag: str | None
    ) -> "CellProgram":
        """Analyse a program, unless one of the same structure was analysed lately.

        Args:
            widths: The number of its inputs from each axis, and last of those that all cells share.
            code_tag: The name under which it computes how a training ended.
            trained_tag: The name under which it computes trained leaves, if they are to be kept.
        """

        def analyse() -> CellProgram:
            jaxpr, constants = programs.inline_calls(program.jaxpr)
            of_inputs = [_alone(k) for k, width in enumerate(widths[:-1]) for _ in range(width)]
            inputs = jaxpr.invars[len(jaxpr.invars) - sum(widths) :]
            value, *output = jaxpr.outvars
            trained = variables_with_tag(jaxpr, trained_tag) if trained_tag else []
            codes = variables_with_tag(jaxpr, code_tag)
            columns = list({id(x): x for x in [*output, *trained]}.values())
            column_of = {id(x): k for k, x in enumerate(columns)}
            steps = programs.steps_needed_for([value, *columns, *codes], jaxpr.eqns)
            return cls(
                constants=constants,
                output_columns=[column_of[id(x)] for x in output],
                trained_columns=[column_of[id(x)] for x in trained],
                _jaxpr=jaxpr,
                _vectors=program.vectors,
                _steps=steps,
                _dimensions=programs.find_sources(
                    jaxpr.eqns, dict(zip(inputs, of_inputs, strict=False))
                ),
                _columns=columns,
                _codes=codes,
            )

        settings = program.vectors, tuple(widths), code_tag, trained_tag
        return recall_or_build(("cell", Structure(program.jaxpr), *settings), analyse)

    @property
    def trains(self) -> bool:
        """Whether a cell holds a training, outside any loop or branch."""
        return bool(self._codes)

    @property
    def column_types(self) -> list[Any]:
        """The shape and dtype of what is recorded beside the value, each thing once."""
        return [*map(programs.type_of, self._columns)]

    @property
    def recorded_bytes(self) -> int:
        """What the results of one cell take."""
        return sum(map(programs.size, self._results))

    @functools.cached_property
    def footprint(self) -> dict[Dimensions, int]:
        """For each set of dimensions, about how many bytes a combination of their entries needs."""
        peaks = peak_bytes(self._steps, self._dimensions)
        return {dimensions: size for dimensions, size in peaks.items() if dimensions}

    @functools.cached_property
    def work(self) -> float:
        """About how many operations a cell takes, as `programs.work` counts them."""
        return programs.work(self._steps)

    def shared_work(self, dimension: int | None) -> SharedWork:
        """The steps that depend on exactly this dimension, or with None on no dimension."""
        own = [step for step in self._steps if self._spanned(step) == _alone(dimension)]
        rest = [step for step in self._steps if self._spanned(step) != _alone(dimension)]
        wanted = {*programs.operands(rest), *programs.variables(self._results)}
        return SharedWork(dimension, own, [v for step in own for v in step.outvars if v in wanted])

    def on_block(
        self,
        constants: Sequence[Any],
        inputs: Any,
        lengths: Mapping[int, int],
        shared: Sequence[tuple[SharedWork, list[Array], Array]],
    ) -> tuple[Array, list[Array], list[Array], list[list[Array]]]:
        """Evaluate a block of cells, inside a trace.

        Args:
            constants: This object's, and then the program's.
            inputs: The program's arguments. Those of an axis have its entries stacked.
            lengths: The block's length along each dimension, in the order that results are to have.
            shared: Each piece of shared work, its earlier results, and whether to compute it anew.

        Returns:
            The values, the columns, the code of each training, and the results of the shared work.
        """
        known, rest = self._after_shared_work(constants, inputs, lengths, shared)
        values, *others = self._vmapped(rest, self._results, lengths, known)
        columns, codes = others[: len(self._columns)], others[len(self._columns) :]
        return values, columns, codes, [[known[v] for v in work.results] for work, _, _ in shared]

    def _after_shared_work(
        self,
        constants: Sequence[Any],
        inputs: Any,
        lengths: Mapping[int, int],
        shared: Sequence[tuple[SharedWork, list[Array], Array]],
    ) -> tuple[dict[core.Var, Any], list[Step]]:
        """The variables that are known once the shared work is done, and the steps that remain."""
        given = [*programs.unpack_constants(constants, self._vectors), *jax.tree.leaves(inputs)]
        known = dict(zip(self._jaxpr.invars, given, strict=True))
        for work, earlier, is_missing in shared:
            own = {k: length for k, length in lengths.items() if k in work.dimensions}
            anew = functools.partial(self._vmapped, work.steps, work.results, own, known)
            results = lax.cond(is_missing, anew, lambda earlier=earlier: earlier)
            known |= zip(work.results, results, strict=True)
        done = [work.dimensions for work, _, _ in shared]
        return known, [step for step in self._steps if self._spanned(step) not in done]

    @property
    def _results(self) -> list[Any]:
        return [self._jaxpr.outvars[0], *self._columns, *self._codes]

    def _spanned(self, step: Step) -> Dimensions:
        return programs.sources_of(step, self._dimensions)

    def _vmapped(
        self,
        steps: list[Step],
        results: list[Any],
        lengths: Mapping[int, int],
        known: dict[core.Var, Any],
    ) -> list[Array]:
        """Steps under a `vmap` for each dimension. A step spans only those that it needs."""
        read = programs.variables([*programs.operands(steps), *results])
        needed = [v for v in read if v in known]
        work = programs.evaluator(self._jaxpr, steps, needed, results)
        for k, length in reversed([*lengths.items()]):
            axes = tuple(0 if k in self._dimensions.get(v, ()) else None for v in needed)
            work = jax.vmap(work, axes or None, axis_size=length)
        return [jnp.asarray(x) for x in work(*(known[v] for v in needed))]


def _alone(dimension: int | None) -> Dimensions:
    return frozenset([] if dimension is None else [dimension])

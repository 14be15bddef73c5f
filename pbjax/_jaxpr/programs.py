"""Traced functions as jaxprs: their closed-over values, their dependencies, and parts of them.

A *step* is one equation of a jaxpr. Values are tagged by a primitive of pbjax's own, since what
JAX's `checkpoint_name` leaves in a jaxpr depends on its flags.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pbjax._numerics.checks import is_traced

Step = core.JaxprEqn
Sources = frozenset[int]  # the inputs that a variable depends on, as the caller numbers them

# In these steps even 0 or an integer may be a user's setting, and becomes an input. In other steps
# such literals are shapes and indices, and stay in the program so that the compiler can simplify.
_ARITHMETIC = {"add", "sub", "mul", "div", "min", "max", "lt", "le", "gt", "ge", "jit"}
_COPIES = {"broadcast_in_dim", "reshape", "split", "squeeze", "unstack"}  # which cost nothing
_LOOKUPS = {"dynamic_slice", "gather", "slice"}  # which read only what they return
_FACTORISATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
TRAINED, STATUS = "pbjax.params", "pbjax.code"  # the results of a training run, and how it ended
# A number that a cell's value grows with. If some entry of it makes the value NaN, then a NaN
# entry or the least entry must do so too.
INCREASING = "pbjax.increasing"

_tag = core.Primitive("pbjax_tag")


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function whose closed-over values are inputs, so new values leave `jaxpr` the same.

    Attributes:
        jaxpr: The steps. Its inputs are the constants, and then the function's arguments.
        constants: The closed-over arrays, then the scalars, packed in one vector for each dtype.
        vectors: How many of `constants` are such vectors of scalars.
        result: The function's result, with shapes in place of arrays.
    """

    jaxpr: core.Jaxpr
    constants: list[Any]
    vectors: int
    result: Any

    @classmethod
    def of(cls, fn: Callable[..., Any], *examples: Any) -> Self:
        """Trace `fn` now. A new wrapper keeps JAX from answering with an earlier trace."""
        closed, result = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*examples)
        numbers: dict[np.dtype, dict[core.Var, Any]] = {}

        def as_input(x: Any, is_setting: bool = False) -> Any:
            if not isinstance(x, core.Literal) or not _is_datum(np.asarray(x.val), is_setting):
                return x
            numbers.setdefault(type_of(x).dtype, {})[variable := core.Var(x.aval)] = x.val
            return variable

        def with_inputs(step: Step) -> Step:
            name = step.primitive.name
            if name == "pow" or all(isinstance(x, core.Var) for x in step.invars):
                return step
            is_setting = name in _ARITHMETIC and bool(operands([step]))
            return step.replace(invars=[as_input(x, is_setting) for x in step.invars])

        steps, outputs = [*map(with_inputs, closed.jaxpr.eqns)], closed.jaxpr.outvars
        outputs = [*map(as_input, outputs)]
        inputs = [*closed.jaxpr.constvars, *(v for group in numbers.values() for v in group)]
        vectors = [np.array([*group.values()], dtype) for dtype, group in numbers.items()]
        jaxpr = with_steps(closed.jaxpr, [*inputs, *closed.jaxpr.invars], steps, outputs)
        # While JAX's own view of a NumPy array lives, JAX uses it for that array in any precision.
        arrays = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
        return cls(jaxpr, [*arrays, *vectors], len(vectors), result)

    @property
    def one_by_one(self) -> list[Any]:
        """The closed-over values as `jaxpr` takes them, with packed vectors split into scalars."""
        arrays = len(self.constants) - self.vectors
        return [*self.constants[:arrays], *(x for v in self.constants[arrays:] for x in v)]

    @property
    def arguments(self) -> list[core.Var]:
        """The inputs of `jaxpr` that stand for the leaves of the function's arguments."""
        return self.jaxpr.invars[len(self.one_by_one) :]

    def dependencies(self) -> list[Sources]:
        """For each leaf of the result, the positions of the argument leaves that it depends on."""
        marks = {v: frozenset([k]) for k, v in enumerate(self.arguments)}
        sources = find_sources(self.jaxpr.eqns, marks)
        return [sources_of([x], sources) for x in self.jaxpr.outvars]

    def flat(self, depth: float = math.inf) -> Self:
        """Return a copy with the `jit` calls inlined, to this depth. Loops and branches stay."""
        steps: list[Step] = []
        found: dict[core.Var, Any] = {}  # the constants of those calls

        def expand(jaxpr: core.Jaxpr, arguments: Sequence[Any], depth: float) -> list[Any]:
            names = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

            def read(xs: Iterable[Any]) -> list[Any]:
                return [x if isinstance(x, core.Literal) else names[x] for x in xs]

            for step in jaxpr.eqns:
                if step.primitive.name == "jit" and depth:
                    inner = step.params["jaxpr"]
                    held = [core.Var(v.aval) for v in inner.jaxpr.constvars]
                    found.update(zip(held, inner.consts, strict=True))
                    outputs = expand(inner.jaxpr, [*held, *read(step.invars)], depth - 1)
                else:
                    outputs = [core.Var(v.aval) for v in step.outvars]
                    steps.append(step.replace(invars=read(step.invars), outvars=outputs))
                names.update(zip(step.outvars, outputs, strict=True))
            return read(jaxpr.outvars)

        outputs = expand(self.jaxpr, self.jaxpr.invars, depth)
        jaxpr = with_steps(self.jaxpr, [*found, *self.jaxpr.invars], steps, outputs)
        return dataclasses.replace(self, jaxpr=jaxpr, constants=[*found.values(), *self.constants])

    def only(self, pick: Callable[[Any], Any], *, prune: bool = True) -> Self:
        """Return a program that computes only `pick(result)`. `prune` drops unused equations."""
        every = jax.tree.unflatten(jax.tree.structure(self.result), self.jaxpr.outvars)
        outputs = jax.tree.leaves(pick(every))
        steps = steps_needed_for(outputs, self.jaxpr.eqns) if prune else self.jaxpr.eqns
        jaxpr = with_steps(self.jaxpr, self.jaxpr.invars, steps, outputs)
        return dataclasses.replace(self, jaxpr=jaxpr, result=pick(self.result))

    def essence(self) -> tuple[core.Jaxpr, list[Any], list[int]]:
        """Extract the steps that the result depends on, so that two computations can be compared.

        Returns:
            Those steps as a program, the constants that they read, and the positions of the
            argument leaves that they read.
        """
        flat = self.flat()
        jaxpr, constants = flat.jaxpr, dict(zip(flat.jaxpr.invars, flat.one_by_one, strict=False))
        arguments = {v: k for k, v in enumerate(flat.arguments)}
        steps = steps_needed_for(jaxpr.outvars, jaxpr.eqns, set(jaxpr.invars))
        read = variables([*operands(steps), *jaxpr.outvars])
        fixed, given = ([v for v in read if v in inputs] for inputs in (constants, arguments))
        part = with_steps(jaxpr, [*fixed, *given], steps, jaxpr.outvars)
        return part, [constants[v] for v in fixed], [arguments[v] for v in given]

    def __call__(self, *arguments: Any) -> Any:
        constants = unpack_constants(self.constants, self.vectors)
        leaves = jax.core.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)


def _is_datum(x: np.ndarray, is_setting: bool) -> bool:
    if x.ndim or x.dtype.kind not in "fi":
        return False
    return math.isfinite(x) and (is_setting or (x.dtype.kind == "f" and bool(x)))


def unpack_constants(constants: Sequence[Any], vectors: int) -> list[Any]:
    """List a program's constants, traced or not, with the last `vectors` split into scalars."""
    arrays = len(constants) - vectors
    numbers = (x for vector in constants[arrays:] for x in jnp.unstack(jnp.asarray(vector)))
    return [*constants[:arrays], *numbers]


def has_gradient(fn: Callable[[list[Any]], Any], leaves: list[Any]) -> bool:
    """Whether `fn` has a gradient that is not structurally zero, as that of a comparison is."""
    tangent = Program.of(lambda x, t: jax.jvp(fn, (x,), (t,))[1], leaves, leaves)
    return any(k >= len(leaves) for read in tangent.dependencies() for k in read)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """The distinct variables among operands, in order, without the literals."""
    return list(dict.fromkeys(x for x in atoms if isinstance(x, core.Var)))


def operands(steps: Iterable[Step]) -> list[core.Var]:
    """List the distinct variables that these jaxpr equations read."""
    return variables(x for step in steps for x in step.invars)


def sources_of(atoms: Iterable[Any], sources: Mapping[core.Var, Sources]) -> Sources:
    """Return the indices of the inputs that any of `atoms` depends on, according to `sources`."""
    return frozenset().union(*(sources.get(v, ()) for v in variables(atoms)))


def find_sources(
    steps: Iterable[Step], sources: Mapping[core.Var, Sources]
) -> dict[core.Var, Sources]:
    """For every variable, the inputs that it depends on. `sources` numbers the inputs."""
    sources = dict(sources)
    for step in steps:
        sources.update(dict.fromkeys(step.outvars, sources_of(step.invars, sources)))
    return sources


def steps_reading(inputs: Iterable[core.Var], steps: Sequence[Step]) -> list[Step]:
    """List the jaxpr equations that depend, directly or not, on any of the variables `inputs`."""
    reached, found = set(inputs), []
    for step in steps:
        if not reached.isdisjoint(variables(step.invars)):
            found.append(step)
            reached.update(step.outvars)
    return found


def steps_needed_for(
    outputs: Iterable[Any], steps: Sequence[Step], given: Collection[core.Var] = ()
) -> list[Step]:
    """List the equations needed to compute `outputs` when the variables `given` are known.

    If `given` is empty, equations with side effects are kept too.
    """
    wanted, kept = set(variables(outputs)), []
    for step in reversed(steps):
        is_needed = any(v in wanted and v not in given for v in step.outvars)
        if is_needed or (step.effects and not given):
            kept.append(step)
            wanted.update(variables(step.invars))
    return kept[::-1]


def evaluator(
    whole: core.Jaxpr, steps: Sequence[Step], inputs: Sequence[core.Var], outputs: Sequence[Any]
) -> Callable[..., list[Any]]:
    """Return a function that runs the equations `steps` on `inputs`, and lists the `outputs`."""
    return functools.partial(jax.core.eval_jaxpr, with_steps(whole, inputs, steps, outputs), [])


def with_steps(
    whole: core.Jaxpr, inputs: Sequence[core.Var], steps: Sequence[Step], outputs: Sequence[Any]
) -> core.Jaxpr:
    """Copy the jaxpr `whole` with new contents and no constvars, which vary by JAX version."""
    return whole.replace(constvars=[], invars=[*inputs], eqns=[*steps], outvars=[*outputs])


def type_of(x: Any) -> Any:
    """The shape and dtype of an operand."""
    return x.aval


def size(x: Any) -> int:
    """The bytes that an operand takes."""
    return math.prod(x.aval.shape) * x.aval.dtype.itemsize if hasattr(x.aval, "dtype") else 0


def work(steps: Iterable[Step]) -> float:
    """Estimate the scalar operations in jaxpr equations. Matrix products count a tenth."""
    total = 0.0
    for step in steps:
        sizes = [math.prod(getattr(x.aval, "shape", ())) for x in (*step.invars, *step.outvars)]
        if inner := [*programs_in(step)]:
            rounds = step.params.get("length", 10 if step.primitive.name == "while" else 1)
            total += rounds * sum(map(_work_of, inner))
        elif step.primitive.name == "conv_general_dilated":
            outputs = type_of(step.invars[1]).shape[step.params["dimension_numbers"].rhs_spec[0]]
            total += sizes[2] * sizes[1] / max(1, outputs) / 10
        elif step.primitive.name == "dot_general":
            total += math.sqrt(math.prod(sizes)) / 10 + sum(sizes)
        elif step.primitive.name in _FACTORISATIONS:
            total += sizes[0] ** 1.5
        elif step.primitive.name not in _COPIES:
            total += max(sizes[-1:] if step.primitive.name in _LOOKUPS else sizes, default=0)
    return total


def once_per_jaxpr(fn: Callable[[core.Jaxpr], Any]) -> Callable[[core.Jaxpr], Any]:
    """Cache `fn` for as long as each jaxpr lives, since JAX reuses those of jitted functions."""
    known: weakref.WeakKeyDictionary[core.Jaxpr, Any] = weakref.WeakKeyDictionary()
    return lambda jaxpr: known[jaxpr] if jaxpr in known else known.setdefault(jaxpr, fn(jaxpr))


_work_of = once_per_jaxpr(lambda jaxpr: work(jaxpr.eqns))


def programs_in(step: Step) -> Iterator[Any]:
    """Yield the jaxprs nested in an equation: the bodies of a loop, a branch or a call."""
    for value in jax.tree.leaves(list(step.params.values())):
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            yield getattr(value, "jaxpr", value)


def closed_over(program: Program) -> list[Any]:
    """The arrays that a program closes over, with those of the jitted functions that it calls."""

    def within(jaxpr: core.Jaxpr) -> Iterator[Any]:
        for step in jaxpr.eqns:
            yield from (x.val for x in step.invars if isinstance(x, core.Literal))
            for value in jax.tree.leaves(step.params):
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    inner: Any = getattr(value, "jaxpr", value)
                    yield from (*getattr(value, "consts", ()), *within(inner))

    return [x for x in (*program.one_by_one, *within(program.jaxpr)) if jnp.ndim(x)]


def opened(program: Program) -> tuple[list[Any], Callable[..., list[Any]]]:
    """Return a program's closed-over values, and `f(*those, *argument_leaves)` that runs it."""
    jaxpr = (flat := program.flat()).jaxpr
    return flat.one_by_one, evaluator(jaxpr, jaxpr.eqns, jaxpr.invars, jaxpr.outvars)


def longest_axis_read_at(program: Program, position: int) -> int:
    """The longest axis of any closed-over array that is indexed by one argument leaf alone.

    `position` is that leaf's place among the arguments, counted back from the last as −1.
    """
    jaxpr = (flat := program.flat()).jaxpr
    marks = {v: frozenset([v is jaxpr.invars[position]]) for v in flat.arguments}
    sources, lengths = find_sources(jaxpr.eqns, marks), [0]
    for read in (operands([step]) for step in jaxpr.eqns):
        indices = (v for v in read if sources.get(v) == {True})
        if any(jnp.issubdtype(type_of(v).dtype, jnp.integer) for v in indices):
            lengths += [length for v in read if not sources.get(v) for length in type_of(v).shape]
    return max(lengths)


_tag.def_impl(lambda x, *, name: x)
_tag.def_abstract_eval(lambda x, *, name: x)
mlir.register_lowering(_tag, lambda _, x, *, name: [x])
ad.primitive_jvps[_tag] = lambda xs, tangents, *, name: (tagged(xs[0], name), tangents[0])
batching.primitive_batchers[_tag] = lambda xs, axes, *, name: (tagged(xs[0], name), axes[0])


def tagged(x: Any, name: str) -> Array:
    """The array `x` unchanged, but marked with this name in a traced program."""
    return _tag.bind(jnp.asarray(x), name=name)


def is_staging() -> bool:
    """Whether JAX is now recording operations in a jaxpr, as under `jit`, and not running them."""
    return is_traced(_tag.bind(np.False_, name=""))


def variables_with_tag(jaxpr: core.Jaxpr, name: str) -> list[core.Var]:
    """List the variables of an inlined jaxpr that are tagged `name`, outside any loop or branch."""
    steps = (step for step in jaxpr.eqns if step.primitive is _tag)
    return [step.outvars[0] for step in steps if step.params["name"] == name]

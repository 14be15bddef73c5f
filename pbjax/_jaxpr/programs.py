"""A traced function as a list of steps, which can be asked what depends on what, and cut apart."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

Step = core.JaxprEqn
# Which inputs a variable depends on, by numbers that the caller gives them.
Sources = frozenset[int]

# The steps in which even 0 or a whole number may be a user's setting. Elsewhere they give shapes
# and places, around which the compiler simplifies.
_ARITHMETIC = {"add", "sub", "mul", "div", "min", "max", "lt", "le", "gt", "ge", "jit"}
_COPIES = {"broadcast_in_dim", "reshape", "split", "squeeze", "unstack"}  # which cost nothing
_LOOKUPS = {"dynamic_slice", "gather", "slice"}  # which read only what they return
_FACTORISATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
_works: "weakref.WeakKeyDictionary[core.Jaxpr, float]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Program:
    """A function with what it closes over set apart, so that new values leave `jaxpr` the same.

    Attributes:
        jaxpr: The steps. Its inputs are the constants, and then the function's arguments.
        constants: The arrays that it closes over, then its numbers, as one vector for each type.
        vectors: How many of `constants` are such vectors.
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
        """The constants with each number apart, as the program's first inputs take them."""
        arrays = len(self.constants) - self.vectors
        return [*self.constants[:arrays], *(x for v in self.constants[arrays:] for x in v)]

    def part(self, results: slice) -> tuple[core.Jaxpr, list[Any], list[int]]:
        """The steps behind some leaves of the result, and nothing else.

        Returns:
            Those steps as a program, the constants that are its first inputs, and the positions
            among the arguments' leaves of its other inputs.
        """
        jaxpr, held = inline_calls(self.jaxpr)
        held, outputs = [*held, *self.one_by_one], jaxpr.outvars[results]
        constants = dict(zip(jaxpr.invars, held, strict=False))
        arguments = {v: k for k, v in enumerate(jaxpr.invars[len(held) :])}
        steps = steps_needed_for(outputs, jaxpr.eqns, set(jaxpr.invars))
        read = variables([*operands(steps), *outputs])
        fixed, given = ([v for v in read if v in inputs] for inputs in (constants, arguments))
        part = with_steps(jaxpr, [*fixed, *given], steps, outputs)
        return part, [constants[v] for v in fixed], [arguments[v] for v in given]

    def inlined(self) -> Self:
        """The same program with its `jit` calls written out, so that a loop can take it apart."""
        jaxpr, held = inline_calls(self.jaxpr, depth=1)
        return dataclasses.replace(self, jaxpr=jaxpr, constants=[*held, *self.constants])

    def only(self, pick: Callable[[Any], Any]) -> Self:
        """The program for what `pick` takes from the result, without the steps for the rest."""
        every = jax.tree.unflatten(jax.tree.structure(self.result), self.jaxpr.outvars)
        outputs = jax.tree.leaves(pick(every))
        steps = steps_needed_for(outputs, self.jaxpr.eqns)
        jaxpr = with_steps(self.jaxpr, self.jaxpr.invars, steps, outputs)
        return dataclasses.replace(self, jaxpr=jaxpr, result=pick(self.result))

    def first(self) -> Self:
        """The program for the first part of a result that is a tuple."""
        outputs = self.jaxpr.outvars[: len(jax.tree.leaves(self.result[0]))]
        jaxpr = with_steps(self.jaxpr, self.jaxpr.invars, self.jaxpr.eqns, outputs)
        return dataclasses.replace(self, jaxpr=jaxpr, result=self.result[0])

    def __call__(self, *arguments: Any) -> Any:
        constants = unpack_constants(self.constants, self.vectors)
        leaves = jax.core.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)


def _is_datum(x: np.ndarray, is_setting: bool) -> bool:
    if x.ndim or x.dtype.kind not in "fi":
        return False
    return math.isfinite(x) and (is_setting or (x.dtype.kind == "f" and bool(x)))


def unpack_constants(constants: Sequence[Any], vectors: int) -> list[Any]:
    """A program's constants, one for each of its first inputs."""
    arrays = len(constants) - vectors
    numbers = (x for vector in constants[arrays:] for x in jnp.unstack(jnp.asarray(vector)))
    return [*constants[:arrays], *numbers]


def inline_calls(whole: core.Jaxpr, depth: float = math.inf) -> tuple[core.Jaxpr, list[Any]]:
    """The program with `jit` calls written out, and their constants, which now come first."""
    steps: list[Step] = []
    found: dict[core.Var, Any] = {}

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

    outputs = expand(whole, whole.invars, depth)
    flat = with_steps(whole, [*found, *whole.invars], steps, outputs)
    return flat, [*found.values()]


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """The distinct variables among operands, in order."""
    return list(dict.fromkeys(x for x in atoms if isinstance(x, core.Var)))


def operands(steps: Iterable[Step]) -> list[core.Var]:
    """The distinct variables that the steps read."""
    return variables(x for step in steps for x in step.invars)


def sources_of(step: Step, sources: Mapping[core.Var, Sources]) -> Sources:
    """The inputs that a step depends on, given those of its operands."""
    return frozenset().union(*(sources.get(v, ()) for v in variables(step.invars)))


def find_sources(
    steps: Iterable[Step], sources: Mapping[core.Var, Sources]
) -> dict[core.Var, Sources]:
    """For every variable, the inputs that it depends on. `sources` numbers the inputs."""
    sources = dict(sources)
    for step in steps:
        sources.update(dict.fromkeys(step.outvars, sources_of(step, sources)))
    return sources


def constant_results(fn: Callable[..., Any], *examples: Any) -> tuple[bool, ...]:
    """For each leaf of the result of `fn`, whether it depends on none of the arguments."""
    jaxpr = Program.of(fn, *examples).jaxpr
    arguments = jaxpr.invars[-len(jax.tree.leaves(examples)) :]
    sources = find_sources(jaxpr.eqns, dict.fromkeys(arguments, frozenset([0])))
    return tuple(not any(map(sources.get, variables([x]))) for x in jaxpr.outvars)


def steps_needed_for(
    outputs: Iterable[Any], steps: Sequence[Step], given: Collection[core.Var] = ()
) -> list[Step]:
    """The steps needed for `outputs` or for a side effect, when `given` need not be computed."""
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
    """Some steps of a program as a function of their own, from `inputs` to a list of `outputs`."""
    return functools.partial(jax.core.eval_jaxpr, with_steps(whole, inputs, steps, outputs), [])


def with_steps(
    whole: core.Jaxpr, inputs: Sequence[core.Var], steps: Sequence[Step], outputs: Sequence[Any]
) -> core.Jaxpr:
    """A program made from parts of `whole`. It has no constvars, where JAX versions differ."""
    return whole.replace(constvars=[], invars=[*inputs], eqns=[*steps], outvars=[*outputs])


def type_of(x: Any) -> Any:
    """The shape and dtype of an operand."""
    return x.aval


def size(x: Any) -> int:
    """The bytes that an operand takes."""
    return math.prod(x.aval.shape) * x.aval.dtype.itemsize if hasattr(x.aval, "dtype") else 0


def work(steps: Iterable[Step]) -> float:
    """About how many operations on one number the steps make. A product's count a tenth."""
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


def _work_of(jaxpr: core.Jaxpr) -> float:
    """Worked out once for each program, since JAX reuses the programs of jitted functions."""
    if jaxpr not in _works:
        _works[jaxpr] = work(jaxpr.eqns)
    return _works[jaxpr]


def programs_in(step: Step) -> Iterator[Any]:
    """The bodies of a loop, a branch or a call."""
    for value in jax.tree.leaves(list(step.params.values())):
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            yield getattr(value, "jaxpr", value)


def has_slope(fn: Callable[[list[Any]], Any], leaves: list[Any]) -> bool:
    """Whether `fn` has any derivative but one that is 0 by its form, as a comparison's is."""
    jaxpr = Program.of(lambda x, t: jax.jvp(fn, (x,), (t,))[1], leaves, leaves).jaxpr
    sources = find_sources(jaxpr.eqns, dict.fromkeys(jaxpr.invars[-len(leaves) :], frozenset([0])))
    return any(sources.get(v) for v in variables(jaxpr.outvars))

"""Trace a function on every call, and reuse its compiled code if the jaxpr has not changed.

`jax.jit` remembers a function by its identity. A notebook that changes a global and calls the same
function again would get the old answer, which for a bound is an invalid one; and a new lambda with
the old body would be compiled again. Here the function is traced on every call, the arrays that it
closes over become arguments, and executables are remembered by the program's structure.
"""

import dataclasses
import functools
import gc
import hashlib
import importlib
import math
import re
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.extend import core

from pbjax._jaxpr.programs import Program, Step, is_staging, once_per_jaxpr, programs_in
from pbjax._numerics import sharing
from pbjax._numerics.arrays import on_host
from pbjax._numerics.checks import is_traced
from pbjax._numerics.precision import on_accelerator

Built = TypeVar("Built")

_BRIEF = 4e9  # scalar operations, which take about a second
# These options halve the compilation time, and can make the code run half as long again.
_HASTILY: Any = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}

# The parameter that holds the function itself, in a step that also has a custom rule for it.
_CUSTOM_BODIES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
_maps_left = 0  # how many memory maps remained when all compiled code was last dropped


def compile_for(
    fn: Callable[..., Any], *examples: Any, work: float = math.inf
) -> Callable[..., Any]:
    """Compile `fn` for arguments shaped like `examples`, or inline it under a transformation."""
    program = Program.of(fn, *examples)
    if is_traced((program.constants, examples)) or is_staging():
        return dataclasses.replace(program, jaxpr=with_fast_convolutions(program.jaxpr))
    return jit_by_structure(Program.__call__, program, work=work)


def jit_by_structure(
    fn: Callable[..., Any], program: Program, *settings: Hashable, work: float = math.inf
) -> Callable[..., Any]:
    """Compile `fn(program, *settings, ...)`, once for all programs of one structure.

    Args:
        fn: A function that depends on nothing but its arguments.
        work: What all calls will cost, as `programs.work` counts. Little work is compiled with
            fewer optimisations. Leave it out for a certificate, whose rounding is tested with all.
    """
    is_inner = is_traced(program.constants) or is_staging()
    options, mesh = (None, None) if is_inner else (options_for(work), sharing.mesh())

    def build() -> Callable[..., Any]:
        fast = dataclasses.replace(program, jaxpr=with_fast_convolutions(program.jaxpr))
        call = _taking_constants(fn, fast, *settings)
        on_mesh: Any = {"out_shardings": sharing.whole()} if mesh else {}
        return jax.jit(call, keep_unused=True, compiler_options=options, **on_mesh)

    key = fn, settings, _key_of(program), bool(options), mesh, on_accelerator()
    jitted, constants = recall_or_build(key, build), program.constants
    constants = constants if is_inner else sharing.placed(constants)
    if mesh is None:
        return functools.partial(jitted, constants)
    return lambda *arguments: jitted(constants, *sharing.placed(arguments))


def transformed(fn: Callable[..., Any], program: Program, *examples: Any) -> Program:
    """Trace `fn(program, ...)`, such as a gradient, reusing the trace for equal jaxpr structures.

    A structure omits custom derivative rules. A rule inside a jitted function is identified by that
    function, and a program with any other rule is traced afresh.
    """
    calls = [*_calls_in(program.jaxpr)]
    if None in calls:
        return Program.of(functools.partial(fn, program), *examples)
    key = fn, _key_of(program), *calls
    jitted = recall_or_build(key, lambda: jax.jit(_taking_constants(fn, program)))
    return Program.of(functools.partial(jitted, program.constants), *examples)


def _taking_constants(fn: Callable[..., Any], program: Program, *settings: Any) -> Any:
    """Make `fn(program, *settings, ...)` a function of the program's constants and the rest."""
    blank = dataclasses.replace(program, constants=[])  # so that no cache keeps the data alive
    return lambda own, *rest: fn(dataclasses.replace(blank, constants=own), *settings, *rest)


def _key_of(program: Program) -> Hashable:
    """Return a cache key that is equal for programs that differ only in their constants' values."""
    return _structure_of(program.jaxpr), program.vectors, jax.tree.structure(program.result)


def _calls_in(jaxpr: core.Jaxpr) -> Iterator[core.Jaxpr | None]:
    """Yield the jitted functions that a program calls, and None for each custom rule it uses."""
    for step in jaxpr.eqns:
        if step.primitive.name == "jit":
            yield from programs_in(step)
        elif step.primitive.name.startswith("custom") or any(map(_is_object, step.params.values())):
            yield None
        else:
            yield from (call for inner in programs_in(step) for call in _calls_in(inner))


def jit_by_size(rounds: float, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `jit` decorator that optimises less if `rounds` × the arguments' size is small."""

    def decorate(fn: Callable[..., Any]) -> Any:
        plain, hasty = jax.jit(fn, **options), jax.jit(fn, compiler_options=_HASTILY, **options)

        @functools.wraps(fn)
        def call(*arguments: Any, **named: Any) -> Any:
            work = rounds * sum(map(np.size, jax.tree.leaves(arguments)))
            is_brief = not (is_traced(arguments) or is_staging()) and options_for(work)
            return (hasty if is_brief else plain)(*arguments, **named)

        return call

    return decorate


def options_for(work: float) -> dict[str, Any] | None:
    """Return fast-compiling XLA options for an outermost CPU `jit` with little `work`, or None."""
    return _HASTILY if work < _BRIEF and not on_accelerator() and _knows_options() else None


@functools.cache
def _knows_options() -> bool:
    try:
        jax.jit(lambda: None).lower().compile(_HASTILY)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def recall_or_build(key: Hashable, build: Callable[[], Built]) -> Built:
    """Call `build`, unless the cache still holds its result for an equal key."""
    _free_memory_maps(time.monotonic() // 2)
    if not (slot := _slot(key)):
        slot.append(build())
    return slot[0]


@functools.lru_cache(128)
def _slot(key: Hashable) -> list[Any]:
    return []


@functools.lru_cache(1)
def _free_memory_maps(period: float) -> None:
    """Once in each `period`, drop all compiled code if Linux's limit on memory maps is near.

    At that limit the process aborts. Nothing is dropped if that has just failed to help.
    """
    global _maps_left

    def count() -> int:
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    if _MOST_MAPS.exists() and count() > max(0.7 * int(_MOST_MAPS.read_text()), _maps_left + 1000):
        _slot.cache_clear()
        jax.clear_caches()
        gc.collect()
        _maps_left = count()


class Structure:
    """A hashable key for a jaxpr, equal for two jaxprs only if they compute the same function."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._parts = _parts(jaxpr)
        try:
            self._hash = hash(self._parts)
        except TypeError:  # a primitive has a parameter that cannot be compared
            self._hash = id(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Structure):
            return self is other
        return self._hash == other._hash and self._parts == other._parts

    def __repr__(self) -> str:
        return repr(self._parts)


_structure_of = once_per_jaxpr(Structure)


def _parts(jaxpr: core.Jaxpr) -> tuple[Any, ...]:
    numbers: dict[core.Var, int] = {}

    def operand(x: Any) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return numbers[x] if x in numbers else (numbers.setdefault(x, len(numbers)), x.aval)

    inputs = tuple(map(operand, [*jaxpr.constvars, *jaxpr.invars]))
    steps = tuple(
        (step.primitive, _parameters(step), *map(operand, [*step.invars, *step.outvars]))
        for step in jaxpr.eqns
    )
    return len(jaxpr.constvars), inputs, steps, tuple(map(operand, jaxpr.outvars))


def _parameters(step: core.JaxprEqn) -> Hashable:
    """An equation's parameters as a cache key, omitting custom derivatives (new in each trace)."""
    if (body := _CUSTOM_BODIES.get(step.primitive.name)) in step.params:
        return _parameter(step.params[body])
    return tuple((name, _parameter(value)) for name, value in step.params.items())


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        return _structure_of(jaxpr), *(on_host(x).tobytes() for x in getattr(value, "consts", ()))
    if _is_object(value):
        return type(value), *map(_parameter, value.params.items())
    return tuple(map(_parameter, value)) if isinstance(value, tuple | list) else value


def _is_object(value: Any) -> bool:
    """Whether an equation's parameter is an operation object, as custom rules are in newer JAX."""
    return hasattr(value, "in_avals") and hasattr(value, "params")


def with_fast_convolutions(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Rewrite a jaxpr's convolutions in the faster channels-last layout, if running on a CPU."""
    return jaxpr if on_accelerator() else _rewritten(jaxpr)


def channels_last(params: dict[str, Any], images: Array, kernel: Array) -> list[Array]:
    """Compute the convolution that `params` describes, with the batch first and channels last.

    XLA's CPU backend is fast only in that layout. It transposes other convolutions itself, but not
    inside a loop or a branch, where they run up to 25 times slower.
    """
    (rows, channels, *space), (outputs, inputs, *window), result = params["dimension_numbers"]
    last = images.ndim - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    found = lax.conv_general_dilated_p.bind(
        images.transpose(rows, *space, channels),
        kernel.transpose(*window, inputs, outputs),
        **params | {"dimension_numbers": layout, "out_sharding": None},
    )
    return [found.transpose(np.argsort([result[0], *result[2:], result[1]]))]


def _rewritten(value: Any) -> Any:
    """Make the convolutions in a jaxpr or tuple channels-last. With none, return `value` itself."""
    if type(value) is tuple:
        parts = tuple(map(_rewritten, value))
        return value if _are_same(parts, value) else parts
    if isinstance(value, core.Jaxpr):
        steps = [new for step in value.eqns for new in _rewritten_step(step)]
        return value if _are_same(steps, value.eqns) else value.replace(eqns=steps)
    if isinstance(value, core.ClosedJaxpr) and (new := _rewritten(value.jaxpr)) is not value.jaxpr:
        return core.ClosedJaxpr(new, value.consts)
    return value


def _rewritten_step(step: Step) -> list[Step]:
    if step.primitive is not lax.conv_general_dilated_p or step.params.get("out_sharding"):
        params = {name: _rewritten(value) for name, value in step.params.items()}
        is_same = _are_same(params.values(), step.params.values())
        return [step if is_same else step.replace(params=params)]
    types = [x.aval for x in step.invars]
    new = jax.make_jaxpr(functools.partial(channels_last, step.params))(*types).jaxpr
    names: dict[Any, Any] = {v: v for part in new.eqns for v in part.outvars}
    names.update(zip([*new.invars, *new.outvars], [*step.invars, *step.outvars], strict=True))
    return [
        part.replace(invars=[names[v] for v in part.invars], outvars=[names[part.outvars[0]]])
        for part in new.eqns
    ]


def _are_same(new: Any, old: Any) -> bool:
    return [*map(id, new)] == [*map(id, old)]


def digest(parts: Iterable[Any]) -> str:
    """The SHA-256 digest of texts and arrays, with their dtypes and shapes."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, Array) and not (part.is_fully_addressable or part.is_fully_replicated):
            # The array is sharded across processes, all of which must make this call.
            part = multihost_utils.process_allgather(part, tiled=True)
        array = np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else on_host(part)
        sha.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return sha.hexdigest()


def steps_digest(program: Program) -> str:
    """Hash a program's jaxpr without its constants. Hashes compare only under one `software()`."""
    return digest([re.sub(r"0x[0-9a-f]+", "", repr(Structure(program.jaxpr)))])


def program_digest(program: Program) -> str:
    """Hash a program's jaxpr together with the values of its constants."""
    return digest([steps_digest(program), *program.constants])


def software() -> str:
    """The versions of pbjax, JAX and optax, with a digest that tells checkouts of pbjax apart."""
    version = importlib.import_module("pbjax").__version__  # it may not be installed
    others = (f"{name} {metadata.version(name)}" for name in ("jax", "optax"))
    return ", ".join([f"pbjax {version} ({_source_digest()})", *others])


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(file.read_text("utf-8") for file in files)[:12]

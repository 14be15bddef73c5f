"""Compile a function afresh from what it computes now, and reuse the executable when that repeats.

`jax.jit` remembers a function by its identity. A notebook that changes a global and calls the same
function again would get the old answer, which for a bound is an invalid one; and a new lambda with
the old body would be compiled again. Here the function is traced on every call, the arrays that it
closes over become arguments, and executables are remembered by the program's structure.
"""

import dataclasses
import functools
import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from pbjax._jaxpr.convolutions import with_fast_convolutions
from pbjax._jaxpr.programs import Program, programs_in
from pbjax._jaxpr.tags import is_staging
from pbjax._numerics import sharing
from pbjax._numerics.arrays import on_host
from pbjax._numerics.checks import is_traced
from pbjax._numerics.devices import on_accelerator

Built = TypeVar("Built")

# Work of up to about a second, in operations on one number. These options halve the time that it
# takes to compile, and can make it run half as long again.
BRIEF = 4e9
_HASTILY: Any = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}

_CAPACITY = 128
_programs: dict[Hashable, Any] = {}  # least recently used first
_lock = threading.Lock()
_structures: "weakref.WeakKeyDictionary[core.Jaxpr, Structure]" = weakref.WeakKeyDictionary()


def compile_for(
    fn: Callable[..., Any], *examples: Any, work: float = math.inf
) -> Callable[..., Any]:
    """`fn`, compiled for arguments shaped like `examples`. Under a transformation it is inline."""
    program = Program.of(fn, *examples)
    if is_traced((program.constants, examples)) or is_staging():
        return dataclasses.replace(program, jaxpr=with_fast_convolutions(program.jaxpr))
    return jit_by_structure(Program.__call__, program, work=work)


def jit_by_structure(
    fn: Callable[..., Any], program: Program, *settings: Hashable, work: float = math.inf
) -> Callable[..., Any]:
    """`fn(program, *settings, ...)`, compiled only once for programs of one structure.

    Args:
        fn: It depends on nothing but its arguments.
        work: What all its calls will cost, as `programs.work` counts. If that is little, it is
            compiled in haste. Leave it out for a certificate, whose rounding is tested without.
    """
    blank = dataclasses.replace(program, constants=[])
    is_inner = is_traced(program.constants) or is_staging()
    options, mesh = (None, None) if is_inner else (options_for(work), sharing.mesh())

    def build() -> Callable[..., Any]:
        fast = with_fast_convolutions(blank.jaxpr)

        def call(constants: list[Any], *arguments: Any) -> Any:
            own = dataclasses.replace(blank, jaxpr=fast, constants=constants)
            return fn(own, *settings, *arguments)

        on_mesh: Any = {"out_shardings": sharing.whole()} if mesh else {}
        return jax.jit(call, keep_unused=True, compiler_options=options, **on_mesh)

    key = fn, settings, _key_of(program), bool(options), mesh, on_accelerator()
    jitted, constants = recall_or_build(key, build), program.constants
    constants = constants if is_inner else sharing.placed(constants)
    if mesh is None:
        return functools.partial(jitted, constants)
    return lambda *arguments: jitted(constants, *sharing.placed(arguments))


def transformed(fn: Callable[..., Any], program: Program, *examples: Any) -> Program:
    """The program of `fn(program, ...)`, which may differentiate it. That is traced only once.

    A structure omits the rules for derivatives. Those within a jitted function are known by that
    function, and a program with any other is traced afresh.
    """
    calls = [*_calls_in(program.jaxpr)]
    if None in calls:
        return Program.of(functools.partial(fn, program), *examples)
    blank = dataclasses.replace(program, constants=[])

    def call(constants: list[Any], *arguments: Any) -> Any:
        return fn(dataclasses.replace(blank, constants=constants), *arguments)

    jitted = recall_or_build((fn, _key_of(program), *calls), lambda: jax.jit(call))
    return Program.of(functools.partial(jitted, program.constants), *examples)


def _key_of(program: Program) -> Hashable:
    """What two programs share if they differ only in the values of their constants."""
    return _structure_of(program.jaxpr), program.vectors, jax.tree.structure(program.result)


def _calls_in(jaxpr: core.Jaxpr) -> Iterator[core.Jaxpr | None]:
    """The jitted functions that a program calls, and None for each rule outside them."""
    for step in jaxpr.eqns:
        if step.primitive.name == "jit":
            yield from programs_in(step)
        elif step.primitive.name.startswith("custom") or any(map(_is_object, step.params.values())):
            yield None
        else:
            yield from (call for inner in programs_in(step) for call in _calls_in(inner))


def jit_by_size(rounds: float, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for training code, in haste if so many rounds over its arguments are brief."""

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
    """The compiler's options for an outermost `jit` that will do so much work."""
    return _HASTILY if work < BRIEF and not on_accelerator() and _knows_options() else None


@functools.cache
def _knows_options() -> bool:
    try:
        jax.jit(lambda: None).lower().compile(_HASTILY)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def recall_or_build(key: Hashable, build: Callable[[], Built]) -> Built:
    """What `build` returned for an equal key lately, or else what it returns now."""
    with _lock:
        _maps.make_room()
        first = _programs.pop(key, None)
    first = build() if first is None else first
    with _lock:
        _programs[key] = first
        if len(_programs) > _CAPACITY:
            del _programs[next(iter(_programs))]
    return first


class _MemoryMaps:
    """Each compiled kernel holds memory maps, and Linux aborts a process that has too many."""

    def __init__(self) -> None:
        self._next_look, self._kept = 0.0, 0

    def make_room(self) -> None:
        """Forget all compiled code if the limit is near, unless that has just failed to help."""
        if time.monotonic() < self._next_look or not _MOST_MAPS.exists():
            return
        if self._count() > max(0.7 * int(_MOST_MAPS.read_text()), self._kept + 1000):
            _programs.clear()
            jax.clear_caches()
            gc.collect()
            self._kept = self._count()
        self._next_look = time.monotonic() + 2

    def _count(self) -> int:
        return Path("/proc/self/maps").read_bytes().count(b"\n")


_MOST_MAPS, _maps = Path("/proc/sys/vm/max_map_count"), _MemoryMaps()


class Structure:
    """A key that is equal for two programs only if they compute the same."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._parts = _parts(jaxpr)
        try:
            self._hash = hash(self._parts)
        except TypeError:  # a primitive has a parameter that cannot be compared
            self._parts = (_Unique(repr(self._parts)),)
            self._hash = id(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._parts == other._parts

    def __repr__(self) -> str:
        return repr(self._parts)


def _structure_of(jaxpr: core.Jaxpr) -> Structure:
    """Worked out once for each program, since JAX reuses the programs of jitted functions."""
    if jaxpr not in _structures:
        _structures[jaxpr] = Structure(jaxpr)
    return _structures[jaxpr]


class _Unique:
    """Equal to nothing else, but printed as the text, so that a digest still tells the program."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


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
    # Rules for derivatives are new objects in every trace, and an executable never calls them.
    if (
        step.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        and "call_jaxpr" in step.params
    ):
        return _parameter(step.params["call_jaxpr"])
    if step.primitive.name == "custom_vmap_call":  # likewise, and its rule must agree with this
        return _parameter(step.params["call"])
    return tuple((name, _parameter(value)) for name, value in step.params.items())


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        return _structure_of(jaxpr), *(on_host(x).tobytes() for x in getattr(value, "consts", ()))
    if _is_object(value):
        return type(value), *map(_parameter, value.params.items())
    return tuple(map(_parameter, value)) if isinstance(value, tuple | list) else value


def _is_object(value: Any) -> bool:
    """Whether a step's parameter is an operation of its own, as a newer JAX's rules are."""
    return hasattr(value, "in_avals") and hasattr(value, "params")

"""pbjax's main programs, lowered for H100s. Those inside a call are caught as it makes them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.stages import Lowered

import pbjax as pb
from benchmarks import workloads
from h100.pretending import h100s
from pbjax.models.linear import _ridge
from pbjax.sweeps import _chunks


def _blank(tree: Any, sharding: Any) -> Any:
    def like(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x), sharding=sharding)

    return jax.tree.map(like, tree)


def _lower(fn: Any, *arguments: Any, **static: Any) -> Lowered:
    jitted = fn if hasattr(fn, "lower") else jax.jit(fn, static_argnames=[*static])
    return jitted.lower(*_blank(arguments, SingleDeviceSharding(h100s(1)[0])), **static)


class _Caught(BaseException):
    """Carries a program out of the call that would have run it."""


def _caught_in(call: Callable[..., Any], *arguments: Any, **options: Any) -> Lowered:
    """The program that a patched call raises in place of running it."""
    try:
        call(*arguments, **options)
    except _Caught as caught:
        return caught.args[0]
    raise RuntimeError(f"{call.__name__} reached no program to lower")


def _first_chunk(sweep: Callable[..., Any], gpus: int, *, is_screened: bool = False) -> Lowered:
    devices, init = h100s(gpus), _chunks.ChunkFunction.__init__

    def place(function: Any, tree: Any, along: Any = (), **_: Any) -> Any:
        if gpus == 1:
            return _blank(tree, SingleDeviceSharding(devices[0]))
        return _blank(tree, NamedSharding(function._mesh, _chunks._spec(along)))

    def build(function: Any, *settings: Any) -> None:
        def lower(*arguments: Any) -> None:
            raise _Caught(compiled.lower(*arguments))

        init(function, *settings)
        compiled, function.compiled = function.compiled, lower

    with (
        mock.patch.multiple(_chunks.ChunkFunction, place=place, __init__=build),
        mock.patch.object(_chunks, "_memory_of", lambda _: 2**36),
        mock.patch("pbjax.sweeps._sweep.FEWEST_SCREENED", 1 if is_screened else np.inf),
    ):
        return _caught_in(sweep, devices=devices)


def inverse() -> list[Lowered]:
    with jax.enable_x64(True):
        return [_lower(pb.kl_inverse, *workloads.inverse_arguments(10**6))]


def reduced_sweep() -> list[Lowered]:
    """Its floors and its cells, on four GPUs."""

    def sweep(**options: Any) -> Any:
        return workloads.figures_sweep(10**4, 1000, keep=1, **options)

    with jax.enable_x64(True):
        return [_first_chunk(sweep, 4, is_screened=screened) for screened in (True, False)]


def trainings() -> list[Lowered]:
    return [_first_chunk(workloads.Trainings.simulated().sweep, 1)]


def problem_steps() -> list[Lowered]:
    problem, key = workloads.network_problem(), jax.random.key(0)
    return [
        _lower(lambda start: problem.train(start, batch_size=128, key=key).params, problem.prior)
    ]


def problem_draws() -> list[Lowered]:
    problem, key = workloads.network_problem(), jax.random.key(0)
    return [
        _lower(lambda posterior: problem.measure(posterior, key=key)._evidence.risk, problem.prior)
    ]


def annealing() -> list[Lowered]:
    """One stage of four particles."""

    def lower(stage: Any, *arguments: Any) -> None:
        raise _Caught(_lower(stage, *arguments))

    problem = workloads.network_problem()
    with mock.patch("pbjax.problems._sampler.compile_for", lower):
        return [_caught_in(problem.anneal, problem.prior, key=jax.random.key(0), particles=4)]


@contextlib.contextmanager
def _lowering_calls(module: Any, name: str, found: dict[str, Lowered]) -> Iterator[None]:
    """Lower the first call of the jitted function `module.name`."""
    real = getattr(module, name)

    def noted(*arguments: Any, **static: Any) -> Any:
        if name not in found:
            with jax.enable_x64(True):
                found[name] = _lower(real, *arguments, **static)
        return real(*arguments, **static)

    with mock.patch.object(module, name, noted):
        yield


def classifier() -> list[Lowered]:
    """The default classifier's training."""
    found: dict[str, Lowered] = {}
    with _lowering_calls(_ridge, "_trained", found):
        workloads.classify(1100)
    return [*found.values()]

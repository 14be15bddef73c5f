"""`tune`: train a posterior together with settings from lists, and charge every list."""

import dataclasses
import itertools
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.checks import FINITE, POSITIVE, check_list, one_of, require, scalar
from pbjax.certificates import Ledger
from pbjax.problems._certified import Certified
from pbjax.problems._draws import DRAWS, Subsample, Tolerance
from pbjax.problems._problem import Problem
from pbjax.problems._training import in_prior_units

Search = Literal["round", "snap", "walk", "grid", "hold"]
Settings = dict[str, Any]

_TRAINED = ("round", "snap")
_PATIENCE = 1.1  # a walk ends at this many times the least objective so far
_MOST_NATS = 300  # of one list's charge, so that the share of δ stays a float, for two lists too
_THRESHOLDS = (0.5, 0.9, 1.5, math.inf)  # an array's smaller entries are rounded to 0


@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    """A list of candidates for one setting of `tune`, written down without looking at the rows.

    Attributes:
        values: The candidates. Floats are trained and then rounded to the list. Anything else,
            such as whole numbers, names or functions, is tried one by one.
        weights: Each candidate's share of δ, equal by default. They are scaled to total 1.
        log: Whether the setting is trained, and rounded, on a logarithmic scale.
        start: Where the search begins, by default in the middle of the list.
        search: How this list is searched, if not as `tune` says.
        unit: What a step of 1 in training moves the setting, or its logarithm, by. Lower it for a
            setting on which the objective is much more curved than on the posterior.
    """

    values: Any
    _: dataclasses.KW_ONLY
    weights: Any = None
    log: bool = False
    start: Any = None
    search: Search | None = None
    unit: float = 1.0

    def __post_init__(self) -> None:
        values = self.values.tolist() if np.ndim(getattr(self.values, "shape", 0)) else self.values
        if isinstance(values, str | Mapping) or not isinstance(values, Sequence) or not values:
            raise TypeError(f"values must be a list with an entry or more, got {values!r:.60}")
        values = [x.item() if getattr(x, "shape", None) == () else x for x in values]
        weights = np.ones(len(values)) if self.weights is None else self.weights
        require("weights", weights, POSITIVE)
        if np.shape(weights) != (len(values),):
            raise ValueError(f"weights needs a number for each of the {len(values)} values")
        weights = np.asarray(weights, np.float64) / math.fsum(weights)
        if all(type(x) in (int, float) for x in values):
            require("values", values, POSITIVE if self.log else FINITE)
            values, places = np.unique(values, return_inverse=True)
            values, weights = values.tolist(), np.bincount(places, weights)
        vars(self).update(values=tuple(values), weights=None if self.weights is None else weights)

    @staticmethod
    def integers(
        weight: Callable[[Any], Any] | None = None,
        *,
        shape: tuple[int, ...] = (),
        scale: Any = 2.0,
        lowest: float = -math.inf,
        start: Any = 0,
        search: Search | None = None,
        unit: float = 1.0,
    ) -> "Listed":
        """Make a `Listed` setting that may be any integer, at a union-bound cost growing with size.

        Args:
            weight: `weight(k)` is a smooth, elementwise JAX function that totals at most 1 over
                the whole numbers. The default is the mass of a Cauchy distribution within ½ of k,
                so a far point costs about 2 ln k.
            shape: The setting's array shape. Each entry is a whole number, held as a float.
            scale: The scale of that Cauchy distribution, or several to mix evenly. All entries of
                an array use the same one. A scale of 0 puts all its weight on zeros.
            lowest: The least number on the list.
            start: As in `Listed`, as are `unit` and `search`, which cannot be "walk" or "grid".
        """
        scales = check_list("scale", scale, FINITE)
        one_of("search", search or "round", (*_TRAINED, "hold"))
        some = max(lowest, -1e5) + np.arange(2e5)
        if weight and not 0 < np.asarray(weight(some), float).sum() <= 1 + 1e-6:
            raise ValueError("weight must total at most 1 over the whole numbers")
        start = np.broadcast_to(np.asarray(start, float), shape)
        return _Integers(
            [0.0],
            start=start,
            search=search,
            unit=unit,
            weight=weight,
            scales=abs(scales),
            lowest=float(np.ceil(lowest)),
        )

    def _searched(self, default: Search) -> Search:
        """Return this setting's search method: "grid" if its candidates cannot be trained."""
        one_of("search", search := self.search or default, get_args(Search))
        if search in _TRAINED and not all(type(x) is float for x in self.values):
            return "grid"
        return "hold" if len(self.values) == 1 else search

    def _first(self) -> Any:
        return self.values[len(self.values) // 2] if self.start is None else self.start

    def _entries_near(self, value: Any) -> list[Any]:
        """List the candidates to which a trained value may be rounded: here, only the nearest."""
        if all(type(x) in (int, float) for x in self.values):
            gaps = self._position(np.array(self.values)) - self._position(np.asarray(value))
            return [self.values[abs(gaps).argmin()]]
        return [self.values[self._place(value)]]

    def _position(self, value: Any) -> Any:
        """Map a setting to the optimiser's scale: its value, or its log, divided by `unit`."""
        return (np.log(np.maximum(value, 1e-300)) if self.log else value) / self.unit

    def _value(self, position: Any, xp: Any) -> Any:
        """Map a trained variable to a setting, clipped to range. An end keeps its gradient."""
        low, high = (float(self._position(x)) for x in (self.values[0], self.values[-1]))
        within = self.unit * xp.where(
            position < low, low, xp.where(position > high, high, position)
        )
        return xp.exp(within) if self.log else within

    def _smooth_charge(self, position: Array) -> Any:
        """A differentiable estimate of this setting's union-bound cost in nats, for training."""
        if self.weights is None:
            return math.log(len(self.values))
        return jnp.interp(position, self._position(np.array(self.values)), -np.log(self.weights))

    def _charged(self, ledger: Ledger, name: str, value: Any) -> Ledger:
        if self.weights is None:
            return ledger.charging({name: len(self.values)})
        weight = self.weights[self._place(value)] * (1 - 1e-12)
        return ledger.weighted(name, float(weight), length=len(self.values))

    def _place(self, value: Any) -> int:
        for place, entry in enumerate(self.values):
            if entry is value or (type(entry) in (int, float, str, tuple) and entry == value):
                return place
        raise ValueError(f"start must be an entry of its list, got {value!r:.60}")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Integers(Listed):
    weight: Callable[[Any], Any] | None
    scales: np.ndarray
    lowest: float

    def _searched(self, default: Search) -> Search:
        return self.search or (default if default in (*_TRAINED, "hold") else "round")

    def _entries_near(self, value: Any) -> list[Any]:
        """List integer roundings of `value`. Some zero an array's small entries, to save δ."""
        if not np.ndim(value):
            return [max(self.lowest, float(np.round(value))) + 0.0]
        rounded = [np.round(value) * (abs(value) >= least) + 0.0 for least in _THRESHOLDS]
        distinct = {x.tobytes(): x for x in rounded}.values()  # with the nearest first
        affordable = [x for x in distinct if self._nats(x) < _MOST_NATS]
        return affordable or [np.zeros_like(value)]

    def _value(self, position: Any, xp: Any) -> Any:
        return xp.where(self.unit * position < self.lowest, self.lowest, self.unit * position)

    def _smooth_charge(self, position: Array) -> Any:
        position = self._value(position, jnp)
        if self.weight:
            return -jnp.sum(jnp.log(self.weight(position) + 1e-30))
        width = 0.7 if np.ndim(position) else max(0.7, self.scales.max())
        return self._nats(0 * self.start + max(0, self.lowest)) + jnp.sum(
            jnp.log1p((position / width) ** 2)
        )

    def _nats(self, value: Any) -> float:
        """The union-bound cost of an integer setting in nats: −ln of its prior weight."""
        steps, scales = np.ravel(value), self.scales[:, None]
        if self.weight:
            masses = np.asarray(self.weight(steps), np.float64)[None] * (1 - 2e-6)
        else:
            masses = np.arctan2(scales, scales**2 + steps**2 - 0.25) / math.pi
        weight = float(masses.prod(axis=1).mean()) * (1 - 1e-9)
        return -math.log(weight) if weight > 0 and steps.min() >= self.lowest else math.inf

    def _charged(self, ledger: Ledger, name: str, value: Any) -> Ledger:
        if (nats := self._nats(value)) > _MOST_NATS:
            raise ValueError(f"{name} ended at {value}, where its list has next to no weight")
        return ledger.weighted(name, math.exp(-nats))


class Tuned(NamedTuple):
    """The settings and posterior that `search_lists` picked, not yet certified.

    Attributes:
        settings: The entry picked from each list.
        posterior: The posterior that was trained under them.
        variables: The point that `coordinates` maps to the posterior, or else the posterior.
        problem: What `build` gives for the settings, with every list charged to its `ledger`.
        value: The objective at the end.
        trace: The objective at each step of the last training run.
    """

    settings: Settings
    posterior: Any
    variables: Any
    problem: Problem
    value: float
    trace: Any


def tune(
    build: Callable[..., Problem],
    lists: Mapping[str, Listed],
    start: Any,
    *,
    search: Search = "round",
    key: Array | None = None,
    keep_prior: bool = False,
    draws: int | Subsample | Tolerance = DRAWS,
    compared: Mapping[str, int] | None = None,
    **training: Any,
) -> Certified:
    """Choose hyperparameters by minimising the bound, train a posterior, and return it `Certified`.

    The certificate pays for a union bound over each setting's list of candidates, so the settings
    may change the prior, the features, the loss or the predictor.

    Args:
        build: `build(**settings)` gives a `Problem`, always with the same δ. A setting that is
            being trained arrives as a traced number. Make a `Rows` once, outside `build`, so that
            the data is checked once.
        lists: A `Listed` for each setting.
        start: The posterior to begin with, or a function that gives it from a problem.
        search: "round" trains the settings with the posterior, rounds them to their lists, and
            trains the posterior again. "snap" only rounds, which suits a fine list.
            "walk" goes from entry to entry while the bound falls, each
            time from the last posterior, which suits an objective with many local minima. "grid"
            trains at every entry. "hold" stays at the list's `start`.
        key: The source of any draws.
        keep_prior: As in `Problem.fit`, as are `draws` and `compared`.
        **training: Options of `Problem.train`. `coordinates` also gets the settings as keywords,
            and later runs keep their checkpoints in numbered files beside `checkpoint`.

    Example:
        >>> from pbjax.posteriors import Gaussian
        >>> points = np.random.default_rng(0).normal(2, 0.3, size=1000)
        >>> def losses(posterior, x):  # the mean of 1 − exp(−(h − x)²/2)
        ...     variance = 1 + jnp.exp(2 * posterior.log_scale)
        ...     return 1 - jnp.exp(-((posterior.mean - x) ** 2) / (2 * variance)) / variance**0.5
        >>> def build(scale):
        ...     return Problem.exact(losses, points, Gaussian(0.0, jnp.log(scale)))
        >>> found = tune(build, {"scale": Listed([0.02, 0.2, 2.0, 20.0], log=True)}, Gaussian(0.0))
        >>> found.settings, found.certificate.ledger.choices
        ({'scale': 2.0}, {'scale': 4})
    """
    found = search_lists(build, lists, start, search=search, key=key, **training)
    shown = {name: training[name] for name in ("devices", "progress") if name in training}
    certified = found.problem.certified(
        found.posterior, key=key, keep_prior=keep_prior, draws=draws, compared=compared, **shown
    )
    return dataclasses.replace(certified, settings=found.settings)


def search_lists(
    build: Callable[..., Problem],
    lists: Mapping[str, Listed],
    start: Any,
    *,
    search: Search = "round",
    coordinates: Callable[..., Any] | None = None,
    **training: Any,
) -> Tuned:
    """Pick settings from lists and train a posterior as `tune` does, but without certifying.

    Use it to pick settings on a cheap stand-in for a problem. Then give the real one
    `delta=found.problem.ledger`, which has paid for them.
    """
    if not isinstance(lists, Mapping) or not all(isinstance(x, Listed) for x in lists.values()):
        raise TypeError(f"lists must map each setting's name to a Listed, got {lists!r:.60}")
    run = _Search(build, lists, {k: x._searched(search) for k, x in lists.items()}, coordinates)
    first = {
        name: listed._first()
        if run.ways[name] in _TRAINED
        else listed._entries_near(listed._first())[0]
        for name, listed in lists.items()
    }
    run.options, grid = training, run.searched_by("grid")
    combinations = itertools.product(*(lists[name].values for name in grid))
    starts = (first | dict(zip(grid, entries, strict=True)) for entries in combinations)
    return min((run.from_start(settings, start) for settings in starts), key=_value)


@dataclasses.dataclass
class _Search:
    """The state and the search methods of one hyperparameter search by `search_lists`."""

    build: Callable[..., Problem]
    lists: Mapping[str, Listed]
    ways: Mapping[str, Search]
    coordinates: Callable[..., Any] | None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    runs: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    delta: float | None = None

    def searched_by(self, *ways: str) -> list[str]:
        return [name for name in self.lists if self.ways[name] in ways]

    def from_start(self, settings: Settings, start: Any) -> Tuned:
        """Search from the initial `settings` and posterior `start`, and return the best `Tuned`.

        Float settings are trained with the posterior, and those searched by "walk" are stepped
        through. The floats are then rounded to candidates, and the posterior is retrained if asked.
        """
        if callable(start) and not hasattr(start, "kl"):
            start = start(self.problem(settings, ()))
        free = self.searched_by(*_TRAINED)
        best = self.descend(settings, start, free)
        for name in self.searched_by("walk"):
            best = min([best, *self.walk(best, name, free)], key=_value)
        # An array is rounded by itself, so that the other settings can adapt to that.
        arrays = [name for name in free if np.ndim(settings[name])]
        numbers = [name for name in free if name not in arrays]
        for names in filter(None, [*([name] for name in arrays), numbers]):
            free = [name for name in free if name not in names]
            near = [self.lists[name]._entries_near(best.settings[name]) for name in names]
            rounded = [
                best.settings | dict(zip(names, entries, strict=True))
                for entries in itertools.product(*near)
            ]
            if not free and not self.searched_by("round"):
                return self.snapped(best, rounded[0])
            best = min((self.descend(each, best.variables, free) for each in rounded), key=_value)
        return best

    def snapped(self, found: Tuned, settings: Settings) -> Tuned:
        """Return `found` at the rounded `settings`, with their union bound, without retraining."""
        if self.coordinates:
            found = found._replace(posterior=self.coordinates(found.variables, **settings))
        return found._replace(settings=settings, problem=self.problem(settings, [*self.lists]))

    def walk(self, start: Tuned, name: str, free: list[str]) -> Iterator[Tuned]:
        """Yield fits stepping setting `name` down, then up, until the objective clearly worsens."""
        listed, least = self.lists[name], start.value
        place = listed._place(start.settings[name])
        for entries in (listed.values[:place][::-1], listed.values[place + 1 :]):
            last = start
            for entry in entries:
                yield (last := self.descend(last.settings | {name: entry}, last.variables, free))
                least = min(least, last.value)
                if not last.value - least < (_PATIENCE - 1) * abs(least):
                    break

    def problem(self, settings: Settings, charged: Sequence[str]) -> Problem:
        """Build the problem for `settings`, with a union bound over each list in `charged`."""
        problem = self.build(**settings)
        if not isinstance(problem, Problem):
            raise TypeError(f"build must return a Problem, got {type(problem).__name__}")
        ledger = problem.ledger
        if (self.delta or ledger.total) != ledger.total:
            raise ValueError("build must give every problem the same delta")
        self.delta = ledger.total
        for name in charged:
            ledger = self.lists[name]._charged(ledger, name, settings[name])
        return problem.with_ledger(ledger)

    def descend(self, settings: Settings, start: Any, free: list[str]) -> Tuned:
        """Train the posterior once, jointly with the settings named in `free`."""
        charged = [name for name in self.lists if name not in free]
        first, rounded = self.problem(settings, charged), self.searched_by(*_TRAINED)
        # Whole numbers are traced when held too, so that the stages of a search share a program.
        rounded = [k for k, x in self.lists.items() if k in rounded or isinstance(x, _Integers)]
        # The objective takes δ as at least 10⁻³⁰, for float32. Any further charge is added here.
        excess = max(0.0, math.log(1e-30 / first.ledger.delta()))
        point, restored = start, lambda point: point
        if self.coordinates is None and self.options.get("optimizer") is None:
            point, restored = in_prior_units(start, first.prior)
        origin = {k: self.lists[k]._position(np.asarray(settings[k], float)) for k in rounded}

        def posterior_at(point: Any, settings: Settings) -> Any:
            return self.coordinates(point, **settings) if self.coordinates else restored(point)

        def at(state: Any) -> tuple[Problem, Any, Any]:
            """Map the optimiser's state to the problem, posterior and union-bound cost in nats.

            A fixed setting's update is multiplied by 0, so all runs share one compiled program.
            """
            own, nats = dict(settings), excess
            for name in rounded:
                listed, moves = self.lists[name], float(name in free)
                position = origin[name] + moves * state[1][name]
                own[name] = listed._value(position, jnp)
                nats += moves * listed._smooth_charge(position)
            problem = self.build(**own).with_ledger(first.ledger) if rounded else first
            return problem, posterior_at(state[0], own), nats

        options = dict(self.options)
        if (file := options.get("checkpoint")) and (number := next(self.runs)):
            options["checkpoint"] = pathlib.Path(file).with_suffix(f".{number}.zip")
        first._require_trainable(posterior_at(point, settings), point)
        zeros = {name: np.zeros_like(origin[name]) for name in rounded}
        fit = first._train(at, (point, zeros), **options)
        point, moved = fit.params
        for name in free:
            value = self.lists[name]._value(origin[name] + np.asarray(moved[name], float), np)
            settings = settings | {name: value if np.ndim(value) else scalar(name, value, FINITE)}
        posterior = posterior_at(point, settings)
        value = float(np.nan_to_num(fit.value, nan=np.inf))
        variables = point if self.coordinates else posterior
        return Tuned(settings, posterior, variables, first, value, fit.trace)


def _value(found: Tuned) -> float:
    return found.value

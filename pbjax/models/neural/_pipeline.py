"""`train_and_certify`: split the data, train a network's prior and posterior, and certify it."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pathlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax import bounds, predictors
from pbjax._numerics.arrays import generator_for, key_for
from pbjax._numerics.checks import (
    OPEN_UNIT,
    POSITIVE,
    array_without_mask,
    count,
    one_of,
    require,
    scalar,
)
from pbjax.certificates import Bound, Certificate, Ledger, beside_constant
from pbjax.models._networks.choice import chosen_weights, warn_of_copies
from pbjax.models._networks.network import (
    Apply,
    Network,
    Surrogate,
    Weights,
    shuffled,
    typical_size,
)
from pbjax.models._networks.start import require_fresh_start
from pbjax.models.neural._certifying import certify_stages, problem_of, require_gibbs
from pbjax.models.neural._distributions import (
    Distribution,
    GridPrior,
    Prior,
    by_name,
    distribution_of,
    with_start_index,
)
from pbjax.models.neural._result import CertifiedNetwork, certified_network
from pbjax.models.neural._training import (
    BATCH_SIZE,
    STEPS,
    Augment,
    Optimizer,
    Path,
    trained_mean,
    trained_posterior,
    trained_with_layers,
)
from pbjax.optimize import checkpoint_notes, on_views
from pbjax.posteriors import Gaussian, Laplace
from pbjax.problems import DRAWS, Certified, Problem, Rows

_FAMILIES: dict[str, type[Distribution]] = {"gaussian": Gaussian, "laplace": Laplace}
_QUIET_SPREAD, _PROBE_ROWS = 0.03, 64
_ANNEALING_WORK = 125 * 10**9  # stages × rows × weights, which take a CPU a minute or two
_FEWEST_STAGES, _USUAL_STAGES = 25, (200, 5000)
_OWN_SPLIT = (
    "No prior_rows were given, and this split is not that of Rows.split. So nothing was fitted or "
    "tuned beforehand on any of the rows."
)
_GIVEN_SPLIT = (
    "The rows set aside were named by position, in prior_rows or by a checkpoint. They were drawn "
    "at random as by Rows.split, neither stratified nor drawn again for a better result, and "
    "whatever was fitted or tuned beforehand saw no others."
)


def train_and_certify(
    apply_fn: Apply,
    params: Any,
    X: Any,
    y: Any,
    *,
    key: Array,
    delta: float = 0.05,
    prior: str = "learned",
    predictor: str = "gibbs",
    family: str = "gaussian",
    only: Any = None,
    prior_scale: Any = None,
    prior_fraction: float | None = None,
    prior_rows: Any = None,
    prior_optimizer: Optimizer = None,
    prior_steps: int = STEPS,
    augment: Augment | None = None,
    stages: int = 6,
    objective: str | Bound = bounds.seeger_objective,
    surrogate: Surrogate | None = None,
    optimizer: Optimizer = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    anneal_stages: int | None = None,
    draws: int = DRAWS,
    mc_fraction: float = 0.2,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> CertifiedNetwork:
    """Split the rows, train a prior and then a posterior, and bound the network's error rate.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: Any pytree, freshly initialised or trained on other data. It must not have seen the
            bound's rows: certify a network that has with `pbjax.certify_holdout`, on new rows.
        X: An array or a table of rows, or a tuple or dictionary of those.
        y: The classes, numbered from 0.
        key: The source of the split, the batches and the draws.
        delta: The total probability of failure.
        prior: "learned" trains the prior on a part of the rows, and certifies it on the rest,
            unless a posterior beats it. "init" sets no row aside, and centres it at `params` or at
            0. "recursive" makes each stage's posterior the next one's prior.
        predictor: "gibbs" draws weights for every prediction. "deterministic" is one network:
            under "init" an annealed draw, and else a plain draw or the learned prior's mean.
        family: "gaussian" or "laplace".
        only: The leaves that are trained and random: a path such as "head", a filter of flax NNX,
            a list of those, a function of a path, a filter spec of equinox or a mask of optax. The
            others stay as they are in `params`. By default only running statistics do.
        prior_scale: A number, a pytree of them, or "grid" to learn it as a `GridPrior`. By default
            "init" picks one for each layer from a list, "recursive" has "grid", and a learned
            prior has one that hardly disturbs it on its own rows.
        prior_fraction: A learned prior's share of the rows, by default a half.
        prior_rows: The positions of the rows that no bound may count, as the `index` of the first
            part of `Rows.split`. A learned prior trains on them, as does every stage of a
            recursion. Give them if anything was fitted or tuned on those rows: without them, the
            call draws another split.
        prior_optimizer: An optax optimiser for a learned prior, which sees the tree of `params`.
            The default is Adam.
        prior_steps: Its number of updates.
        augment: `augment(key, x)` changes a batch of a learned prior's rows.
        stages: The length of a recursion. Each stage doubles the rows seen.
        objective: The bound that the posterior minimises. Its certificate is always `seeger`'s.
        surrogate: `surrogate(scores, labels)` gives the objective a loss in [0, 1] for each row.
            The default is a softmax of rescaled scores.
        optimizer: An optax optimiser for the posterior, which works in the prior's standard units.
            Masks and labels for `params` apply to both the mean and the log scale of a leaf.
        steps: Its number of updates, in each stage.
        batch_size: The rows in one update.
        anneal_stages: The `stages` of `Problem.anneal`, or 0 for a plain draw. The default is two
            for each weight, from 200 to 5,000. It falls as rows × weights grows, to 0 past 5·10⁹.
        draws: The least number of draws that estimate a Gibbs network's error.
        mc_fraction: The part of `delta` that pays for that estimate.
        groups: For each row, the subject that it belongs to. A group stays on one side of every
            split and counts once.
        choices: The lists from which any setting was picked with the bound's rows, and their sizes.
        held_out: Vouches that `params` never saw the bound's rows. Without it, a start that is
            evidently trained, or has updated running statistics, is refused.
        checkpoint: A folder from which the same call resumes.
        progress: Whether long steps show a bar.
    """
    one_of("prior", prior, ("learned", "init", "recursive"))
    one_of("predictor", predictor, ("deterministic", "gibbs"))
    one_of("family", family, _FAMILIES)
    if (prior, predictor) == ("recursive", "deterministic"):
        raise ValueError("the recursive bound is about a Gibbs predictor: pick another prior")
    if prior != "learned" and (augment is not None or prior_optimizer is not None):
        raise ValueError(f"augment and prior_optimizer train a learned prior, and not {prior!r}")
    require_gibbs("objective", objective, may_take_spread=True)
    on_views((optimizer, None))  # which refuses a bad optimiser before the prior is trained
    whole, seconds = Ledger.of(delta, choices=choices), dict[str, float]()
    sampled, law = whole.sampling(mc_fraction), _FAMILIES[family]
    draws, steps, stages = count("draws", draws), count("steps", steps), count("stages", stages)
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    warn_of_copies(network, start)
    first = _centred(law, start, prior_scale, network)
    network, rows = network.for_rows(X, y, groups)
    if anneal_stages is None:
        size = sum(x.size for x in start.values())
        anneal_stages = min(np.clip(2 * size, *_USUAL_STAGES), _ANNEALING_WORK // len(rows) // size)
        anneal_stages = int(anneal_stages) * (anneal_stages >= _FEWEST_STAGES)
    elif anneal_stages != 0:
        count("anneal_stages", anneal_stages)
        if (prior, predictor) != ("init", "deterministic"):
            raise ValueError('anneal_stages is for prior="init" with predictor="deterministic"')

    def file(name: str) -> pathlib.Path | None:
        return None if checkpoint is None else pathlib.Path(checkpoint, f"{name}.zip")

    def options(name: str, **others: Any) -> Any:
        """The options of the training run `name`, with a key and a checkpoint of its own."""
        own = {"key": key_for(name, key), "checkpoint": file(name), "progress": progress}
        return {"steps": steps, "batch_size": batch_size, **own, **others}

    rows, starts = _split(rows, key, file, prior, prior_fraction, prior_rows, stages)
    rests = [rows.examples(start) for start in starts]
    _ = rests[-1].countings  # which refuses rows that are all copies, before any training
    require_fresh_start(network, rests[0], held_out=held_out)
    if prior == "learned":
        own = rows.examples(0, starts[0])
        run = options("prior", steps=count("prior_steps", prior_steps))
        with _timing(seconds, "prior"):
            mean = trained_mean(network, start, own, prior_optimizer, augment, **run)
            if prior_scale is None:
                noted = (path := file("posterior")) and checkpoint_notes(path, rests[0].data)
                prior_scale = (noted or {}).get("prior_scale")  # as pbjax 0.1 noted it
                prior_scale = prior_scale or _quiet_scale(network, law, mean, own, key)
        first = _centred(law, mean, prior_scale, network)

    # A stage trains on the rows so far, for the bound on its own and the later ones.
    chain, share = [first], (sampled if predictor == "gibbs" else whole).delta()
    goal = functools.partial(options, surrogate=surrogate, bound=objective, delta=share)
    # A folder that was begun under the grid of scales goes on under it.
    has_layers = prior == "init" and prior_scale is None
    has_layers = has_layers and not ((path := file("posterior")) and path.exists())
    with _timing(seconds, "posterior"):
        for stage, (rest, stop) in enumerate(zip(rests, [*starts[1:], None], strict=True), 1):
            if has_layers:
                trained = trained_with_layers(network, law(start), rest, optimizer, goal)
            else:
                is_stage = prior == "recursive"
                seen = rows.examples(0, stop) if is_stage else rest
                run = goal(f"stage-{stage}" if is_stage else "posterior", n=rest.n)
                trained = trained_posterior(network, chain[-1], seen, optimizer, **run)
            chain[-1:] = trained.prior, trained.posterior

    rows_left, holdout = rests[-1], None
    drawing: Any = {"key": key, "draws": draws, "progress": progress}
    drawn = None if predictor == "gibbs" else predictors.one_draw()
    problem = functools.partial(problem_of, network, rows_left, mc_fraction=mc_fraction)
    with _timing(seconds, "certificate"):
        if prior == "recursive":
            certificate = certify_stages(network, chain, rests, sampled, **drawing)
            found = Certified(certificate=certificate, posterior=chain[-1])
        elif prior == "learned":
            found, holdout = _prior_or_posterior(problem, chain, whole, drawn, **drawing)
        elif drawn and anneal_stages:
            run = {"stages": anneal_stages, "checkpoint": file("annealing"), "progress": progress}
            found = problem(chain[0], whole, surrogate).anneal(chain[1], key=key, **run)
        else:
            found = problem(chain[0], whole, predictor=drawn).certified(chain[1], **drawing)
        result = certified_network(network, chain[:-1], found, rows_left)
    certificate = beside_constant(found.certificate, rows.data[1], rows.weights)
    return dataclasses.replace(result, certificate=certificate, holdout=holdout, seconds=seconds)


def _prior_or_posterior(
    problem: Callable[..., Problem], chain: Sequence[Any], whole: Ledger, drawn: Any, **drawing: Any
) -> tuple[Certified, Certificate]:
    """Certify a learned prior and its posterior. Return the better, and the hold-out bound.

    `drawn` is the predictor `one_draw()`, or None for the Gibbs predictor.
    """
    (prior, posterior), key = chain, drawing["key"]
    for_prior, for_posterior = whole.keeping_prior()
    trained = problem(prior, for_posterior, predictor=drawn).certified(posterior, **drawing)
    # A grid's scale was learned with these rows, but the prior's mean does not depend on it.
    centred = distribution_of(prior)
    kept = problem(centred if drawn else prior, for_prior, predictor=drawn).certify_prior(key=key)
    named = dataclasses.replace(predictors.one_draw(), name="prior's deterministic")
    holdout = problem(centred, whole, predictor=named).certify_prior(key=key)
    return trained.unless(kept), holdout.certificate


def _split(
    rows: Rows,
    key: Array,
    file: Callable[[str], pathlib.Path | None],
    prior: str,
    fraction: float | None,
    prior_rows: Any,
    stages: int,
) -> tuple[Rows, list[int]]:
    """Reorder the rows. Return them, and per stage how many leading examples its prior may see."""
    n, things = rows.n, "rows" if rows.groups is None else "groups"
    share = 0.5 if fraction is None else scalar("prior_fraction", fraction, OPEN_UNIT)
    doubling = [2.0**-k for k in range(stages - 1, 0, -1)] if prior == "recursive" else []

    def cuts(size: int, fractions: list[float]) -> list[int]:
        ends = [round(fraction * size) for fraction in fractions]
        if any(start >= stop for start, stop in itertools.pairwise([0, *ends, size])):
            setting = f"stages={stages}" if doubling else f"prior_fraction={share}"
            raise ValueError(f"{size} {things} are too few for {setting}")
        return ends

    if prior == "init":
        if prior_rows is not None:
            raise ValueError('prior="init" counts every row: leave the prior_rows out of X and y')
        return shuffled(rows, key), [0]
    if prior_rows is not None:
        rows, aside = _given_split(rows, key, prior_rows)
        if fraction is not None and round(share * n) != aside:
            raise ValueError(
                f"prior_rows holds {aside} of the {n} {things}: leave out prior_fraction={fraction}"
            )
        return rows, [aside + end for end in [0, *cuts(n - aside, doubling)]]
    if prior == "recursive":
        ends = cuts(n, doubling)
        return _own_split(rows, key, min([n, *ends]), file("stage-1")), [0, *ends]
    (aside,) = cuts(n, [share])
    return _own_split(rows, key, aside, file("prior")), [aside]


def _own_split(rows: Rows, key: Array, size: int, checkpoint: pathlib.Path | None) -> Rows:
    """Shuffle the rows for the prior/bound split, by content, in an order that users cannot repeat.

    Otherwise a user could fit a scaler on the prior's part from `Rows.split` and think it safe,
    though the scaled rows would be split differently.

    Args:
        size: The number of examples that the first training run sees.
        checkpoint: That run's file. If it is from pbjax 0.1, its split is kept. A run resumes only
            on the rows that it began with, so it never sees the bound's rows.
    """
    if checkpoint is not None and checkpoint.exists():
        by_content = rows.in_order(rows.order(generator_for("split", key)))
        for earlier in (shuffled(rows, key), by_content):
            if checkpoint_notes(checkpoint, earlier.examples(0, size).data) is not None:
                return _assuming(earlier, _GIVEN_SPLIT)
    return _assuming(rows.shuffled(generator_for("a network's own split", key)), _OWN_SPLIT)


def _given_split(rows: Rows, key: Array, prior_rows: Any) -> tuple[Rows, int]:
    """Put the prior's rows first. Return all rows, and how many examples the prior has."""
    own = array_without_mask("prior_rows", prior_rows)
    if own.ndim != 1 or own.dtype.kind not in "iuf" or not np.isin(own, range(len(rows))).all():
        raise ValueError(
            f"prior_rows must list positions from 0 to {len(rows) - 1}, as the index of a part of "
            f"Rows.split does, got {prior_rows!r:.60}"
        )
    own = own.astype(int)
    others = np.setdiff1d(np.arange(len(rows)), own)
    if not 0 < len(own) < len(rows) or len(own) + len(others) > len(rows):
        raise ValueError("prior_rows must name some of the rows and not all, each only once")
    first, second = rows.take(own), rows.take(others)
    if first.n + second.n > rows.n:
        raise ValueError("prior_rows holds a part of a group: give Rows the same groups=")
    order = np.r_[own[first.members[0]], others[second.order(generator_for("stages", key))]]
    return _assuming(rows.in_order(order), _GIVEN_SPLIT), first.n


def _assuming(rows: Rows, words: str) -> Rows:
    rows.assumptions = [*rows.assumptions, words]
    return rows


@contextlib.contextmanager
def _timing(seconds: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - began


def _quiet_scale(
    network: Network, family: type[Distribution], mean: Weights, rows: Rows, key: Array
) -> float:
    """Find the prior scale at which weight noise moves the scores by about 3% of their spread.

    It costs the prior almost no accuracy, and leaves the posterior as much room as that allows. It
    has two digits, so that another device finds the same and can resume a checkpoint.
    """
    trial, x = 1e-3 * typical_size(mean.values()), rows.take(slice(_PROBE_ROWS)).data[0]
    prior, clean = by_name(family(mean, math.log(trial)), "prior"), network.at(mean).scores(x)
    key = key_for("scale", key)
    with warnings.catch_warnings():  # the trial scale is not the user's, and the rows are few
        warnings.filterwarnings("ignore", ".* is drawn weight by weight")
        noise = network.drawn(network.alone).on_rows(prior, Rows(x), key=key)[:, 0] - clean
    with np.errstate(all="ignore"):
        of_noise, of_scores = (np.float64(each).var(axis=1).mean() for each in (noise, clean))
        moved = math.sqrt(of_noise / of_scores)
    return float(f"{trial * _QUIET_SPREAD / moved if 0 < moved < math.inf else trial:.2g}")


def _centred(family: type[Distribution], mean: Weights, scale: Any, network: Network) -> Prior:
    """Build the prior centred on `mean`, with the given scale or else a grid of scales."""
    if scale is None or isinstance(scale, str):
        one_of("prior_scale", "grid" if scale is None else scale, ("grid",))
        return with_start_index(GridPrior(mean, family=family))
    require("prior_scale", jax.tree.leaves(jax.tree.map(np.min, scale)), POSITIVE)
    return by_name(family(mean, jax.tree.map(np.log, scale)), "prior", mean, network.aliases)

"""One call from rows to a certified network."""

import contextlib
import dataclasses
import math
import pathlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics.arrays import key_for
from pbjax._numerics.checks import OPEN_UNIT, POSITIVE, count, one_of, require, scalar
from pbjax._rows import Rows
from pbjax.certificates import Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._calling import as_function
from pbjax.certificates._holdout import holdout_of_mistakes
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._theorems import PREDICTORS, Bound
from pbjax.models._learned import for_posterior, for_prior
from pbjax.models._sample import Sample
from pbjax.models.neural._certifying import certify_one_draw, certify_stages
from pbjax.models.neural._choice import chosen_weights, warn_of_copies
from pbjax.models.neural._descent import (
    Augment,
    Descent,
    Goal,
    Optimizer,
    Path,
    bound_of_losses,
    descend_posterior,
    descend_prior,
)
from pbjax.models.neural._naming import Distribution, Weights, by_name
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._priors import (
    GridPrior,
    both_by_name,
    charge_index,
    typical_size,
    with_start_index,
)
from pbjax.models.neural._problem import SampleProblem
from pbjax.models.neural._result import FAMILIES, CertifiedNetwork, certified_network
from pbjax.models.neural._rows import Labelled, checked_rows
from pbjax.models.neural._scoring import Surrogate, drawn_classes, drawn_scores, fixed_classes
from pbjax.models.neural._split import cuts, for_given_split, for_own_split, shuffled
from pbjax.models.neural._start import require_fresh_start, require_rows_outside
from pbjax.optimize._checkpoint import stored_notes
from pbjax.problems._draws import DRAWS
from pbjax.problems._training import BATCH_SIZE, STEPS
from pbjax.problems._wording import FRESH_KEY

_QUIET_SPREAD = 0.03
_PROBE_ROWS = 64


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
    draws: int = DRAWS,
    mc_fraction: float = MC_FRACTION,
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
            unless a posterior beats it. "init" centres it at `params`. "recursive" makes each
            stage's posterior the next one's prior.
        predictor: "gibbs" draws weights for every prediction. "deterministic" is one draw from a
            trained posterior, or a learned prior's mean.
        family: "gaussian" or "laplace".
        only: The leaves that are trained and random: a path such as "head", a filter of flax NNX,
            a list of those, a function of a path, a filter spec of equinox or a mask of optax. The
            others stay as they are in `params`. By default only running statistics do.
        prior_scale: A number, a pytree of them, or "grid" to learn it as a `GridPrior`. The default
            is "grid", or for a learned prior a scale that hardly disturbs it on its own rows.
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
    one_of("predictor", predictor, PREDICTORS)
    one_of("family", family, FAMILIES)
    if (prior, predictor) == ("recursive", "deterministic"):
        raise ValueError("the recursive bound is about a Gibbs predictor: pick another prior")
    if prior != "learned" and (augment is not None or prior_optimizer is not None):
        raise ValueError(f"augment and prior_optimizer train a learned prior, and not {prior!r}")
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    warn_of_copies(network, start)
    given = checked_rows(network, start, X, y, groups)
    split = prior_fraction, prior_rows, count("stages", stages)
    sample, aside, ends = _split(given, key, checkpoint, prior, *split)
    unseen = sample.draws(aside, sample.n)
    _ = sample.draws(max([aside, *ends]), sample.n).rows.countings  # refuse before any training
    require_rows_outside(network, unseen.rows, unseen.inputs, unseen.labels)
    if not held_out:
        require_fresh_start(network, unseen.inputs, unseen.labels)
    whole = Ledger.of(delta, choices=choices)
    ledger = whole.sampling(mc_fraction) if predictor == "gibbs" else whole
    objective = as_function(objective)
    bound_of_losses(objective, sample.n, delta)  # refuse a bad one before the prior is trained
    centred = _centred(FAMILIES[family], start, prior_scale, network)
    run = _Run(
        network=network,
        descent=Descent(optimizer, steps, batch_size, key, checkpoint, progress),
        goal=Goal(objective, surrogate, ledger.delta()),
        ledger=ledger,
        mc_fraction=mc_fraction,
        draws=count("draws", draws),
        predictor=predictor,
    )
    if prior == "recursive":
        result = run.recursion(centred, sample, [aside, *ends])
    elif prior == "init":
        result = run.one_posterior(centred, sample)
    else:
        own = sample.draws(0, aside)
        settings = {"optimizer": prior_optimizer, "steps": count("prior_steps", prior_steps)}
        with run.timing("prior"):
            mean = descend_prior(network, start, own, run.descent_for("prior", **settings), augment)
            notes = {}
            if prior_scale is None:
                # Another device would compute other digits, and then refuse the run's checkpoint.
                stored = stored_notes(run.descent_for("posterior").checkpoint).get("prior_scale")
                prior_scale = notes["prior_scale"] = stored or quiet_scale(
                    network, FAMILIES[family], mean, own, key_for("scale", key)
                )
        learned = _centred(FAMILIES[family], mean, prior_scale, network)
        result = run.prior_or_posterior(learned, unseen, notes)
    certificate = beside_constant(result.certificate, sample.labels, sample.weights)
    return dataclasses.replace(result, certificate=certificate, seconds=run.seconds)


def _split(
    given: Labelled,
    key: Array,
    folder: Path | None,
    prior: str,
    fraction: float | None,
    prior_rows: Any,
    stages: int,
) -> tuple[Sample, int, list[int]]:
    """The rows in order, the number of draws that no bound counts, and where later stages start."""
    n, things = given.rows.n, "rows" if given.rows.groups is None else "groups"
    share = 0.5 if fraction is None else scalar("prior_fraction", fraction, OPEN_UNIT)
    doubling = [2.0**-k for k in range(stages - 1, 0, -1)] if prior == "recursive" else []
    if prior == "init":
        if prior_rows is not None:
            raise ValueError('prior="init" counts every row: leave the prior_rows out of X and y')
        return shuffled(given, key), 0, []
    if prior_rows is not None:
        sample, aside = for_given_split(given, key, prior_rows)
        if fraction is not None and round(share * n) != aside:
            raise ValueError(
                f"prior_rows holds {aside} of the {n} {things}: leave out prior_fraction={fraction}"
            )
        ends = cuts(n - aside, doubling, things, f"stages={stages}")
        return sample, aside, [aside + end for end in ends]
    if prior == "recursive":
        ends = cuts(n, doubling, things, f"stages={stages}")
        return for_own_split(given, key, min([n, *ends]), _file(folder, "stage-1")), 0, ends
    (aside,) = cuts(n, [share], things, f"prior_fraction={share}")
    return for_own_split(given, key, aside, _file(folder, "prior")), aside, []


def _file(folder: Path | None, name: str) -> pathlib.Path | None:
    return None if folder is None else pathlib.Path(folder, f"{name}.zip")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Run:
    """Settings for training and certifying one network, and the time that each part took."""

    network: Network
    descent: Descent
    goal: Goal
    ledger: Ledger
    mc_fraction: float
    draws: int
    predictor: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def descent_for(self, name: str, **settings: Any) -> Descent:
        """A descent with a key and a checkpoint of its own."""
        key, file = key_for(name, self.descent.key), _file(self.descent.checkpoint, name)
        return dataclasses.replace(self.descent, key=key, checkpoint=file, **settings)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - began

    def one_posterior(
        self,
        prior: Distribution | GridPrior,
        sample: Sample,
        notes: Mapping[str, float] | None = None,
    ) -> CertifiedNetwork:
        """Train a posterior, and certify it on the same rows."""
        network, key = self.network, self.descent.key
        descent = self.descent_for("posterior", notes=notes or {})
        with self.timing("posterior"):
            posterior, prior, _ = descend_posterior(
                network, prior, sample, sample.n, self.goal, descent
            )
        with self.timing("certificate"):
            if self.predictor == "deterministic":
                weights, found = certify_one_draw(
                    network, posterior, prior, sample, self.ledger, key
                )
                return certified_network(network.at(weights), [prior, posterior], found, sample)
            problem = SampleProblem(
                network,
                sample,
                prior,
                delta=self.ledger.total,
                choices=self.ledger.choices,
                mc_fraction=self.mc_fraction,
            )
            found = problem.certify(posterior, key=key, draws=self.draws, progress=descent.progress)
        return certified_network(network.at(posterior.mean), [prior, posterior], found, sample)

    def prior_or_posterior(
        self, learned: Distribution | GridPrior, sample: Sample, notes: Mapping[str, float]
    ) -> CertifiedNetwork:
        """Keep a learned prior with its test-set bound, unless a trained posterior beats that."""
        kept = dataclasses.replace(self, ledger=for_posterior(self.ledger)).one_posterior(
            learned, sample, notes
        )
        whole, prior = Ledger.of(self.ledger.total, choices=self.ledger.choices), kept._prior
        unmoved, ledger = both_by_name(kept._posterior, prior)[1], for_prior(whole)
        with self.timing("certificate"):
            mistakes = fixed_classes(self.network, unmoved.mean, sample.inputs) != sample.labels
            beside = holdout_of_mistakes(mistakes, sample.rows, whole, "prior's deterministic")
            if self.predictor == "gibbs":  # a grid's scale was learned with these rows
                mistakes, ledger = self._one_pass(unmoved, sample), charge_index(ledger, prior)
            untrained = holdout_of_mistakes(mistakes, sample.rows, ledger, self.predictor)
        if self.predictor == "gibbs":
            assumptions = (*untrained.assumptions, FRESH_KEY)
            untrained = dataclasses.replace(untrained, assumptions=assumptions)
        if untrained.bound <= kept.certificate.bound:
            network = self.network.at(unmoved.mean)
            kept = certified_network(network, [prior, unmoved], untrained, sample)
        return dataclasses.replace(kept, holdout=beside, untrained_bound=untrained.bound)

    def _one_pass(self, prior: Distribution, sample: Sample) -> np.ndarray:
        """Whether fresh weights err on each row. These are as independent as the rows are."""
        rows, key = Rows(sample.inputs.tree), key_for("the prior's pass", self.descent.key)
        return drawn_classes(self.network, prior, rows, key, total=len(rows))[1] != sample.labels

    def recursion(
        self, prior: Distribution | GridPrior, sample: Sample, starts: list[int]
    ) -> CertifiedNetwork:
        """Train each stage on the rows so far, for the bound on its own and the later ones."""
        rests, ends = [sample.draws(start, sample.n) for start in starts], [*starts, sample.n]
        chain: list[Any] = [prior]
        with self.timing("posterior"):
            for stage, rest in enumerate(rests, 1):
                seen, descent = sample.draws(0, ends[stage]), self.descent_for(f"stage-{stage}")
                posterior, chain[-1], _ = descend_posterior(
                    self.network, chain[-1], seen, rest.n, self.goal, descent
                )
                chain.append(posterior)
        key, progress = self.descent.key, self.descent.progress
        with self.timing("certificate"):
            found = certify_stages(
                self.network, chain, rests, self.ledger, key, self.draws, progress
            )
        return certified_network(self.network.at(chain[-1].mean), chain, found, rests[-1])


def quiet_scale(
    network: Network, family: type[Distribution], mean: Weights, sample: Sample, key: Array
) -> float:
    """The scale at which noise moves the scores by a small, fixed part of their spread.

    It costs the prior almost no accuracy, and leaves the posterior as much room as that allows.
    """
    trial, x = 1e-3 * typical_size(mean.values()), sample.inputs[:_PROBE_ROWS].tree
    prior = by_name(family(mean, math.log(trial)), "prior")

    def response(prior: Distribution) -> Array:
        clean = jax.vmap(network.alone, (None, 0))(prior.mean, x)
        noise = drawn_scores(network, prior, x)(x, key) - clean
        return jnp.sqrt(noise.var(axis=1).mean() / clean.var(axis=1).mean())

    with jax.default_matmul_precision("highest"):
        moved = float(compile_for(response, prior)(prior))
    return trial * _QUIET_SPREAD / moved if 0 < moved < math.inf else trial


def _centred(
    family: type[Distribution], mean: Weights, scale: Any, network: Network
) -> Distribution | GridPrior:
    if scale is None or isinstance(scale, str):
        one_of("prior_scale", "grid" if scale is None else scale, ("grid",))
        return with_start_index(GridPrior(mean, family=family))
    require("prior_scale", jax.tree.leaves(jax.tree.map(np.min, scale)), POSITIVE)
    return by_name(family(mean, jax.tree.map(np.log, scale)), "prior", mean, network.aliases)

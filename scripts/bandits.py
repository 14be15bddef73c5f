"""The bandits of Seldin, Laviolette and Shawe-Taylor: regret, its bound and mutual information.

There are 100 states and 20 actions. In each state one action pays 0.6 and the others 0.5, and the
four environments have 1, 3, 7 and 20 different best actions. The baselines learn each state apart.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from benchmarks.bandits import ACTIONS, DISTINCT, STATES, environment
from pbjax.models import bandits
from pbjax.storage import replacing

DELTA, GAP = 0.05, 0.1
# From a state's visits, pulls and credits: its probabilities, and the credit for a round.
Learner = tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]


def ucb(visits: np.ndarray, pulls: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """UCB with Hoeffding's own constant, which explores a quarter as much as UCB1."""
    pulls = pulls + 1e-9
    index = rewards / pulls + np.sqrt(np.log(visits + 2) / (2 * pulls))
    return (index.argmax(axis=1)[:, None] == np.arange(ACTIONS)).astype(float)


def exp3(visits: np.ndarray, _: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """EXP3 on importance-weighted losses, at the rate √(2 ln K/Kn)."""
    rate = np.sqrt(2 * np.log(ACTIONS) / (ACTIONS * (visits + 1)))
    weights = np.exp(rate * (losses.min(axis=1, keepdims=True) - losses))
    return weights / weights.sum(axis=1, keepdims=True)


BASELINES: dict[str, Learner] = {
    "UCB in each state": (ucb, lambda reward, _: reward),
    "EXP3 in each state": (exp3, lambda reward, propensity: (1 - reward) / propensity),
}


def apart(learner: Learner, checkpoints: np.ndarray, seeds: int) -> np.ndarray:
    """The regret of one learner for each state, as seeds × checkpoints.

    It does not matter to them which action is best where, so one environment stands for all. Nor
    does the order of the states, so they all advance together.
    """
    (policy, credit), rng = learner, np.random.default_rng(0)
    means = np.tile(environment(ACTIONS), (seeds, 1))
    pulls, credits, each = np.zeros_like(means), np.zeros_like(means), np.arange(len(means))
    regret = []
    for rounds in np.diff(checkpoints, prepend=0):
        visits = rng.multinomial(rounds, np.full(STATES, 1 / STATES), seeds).ravel()
        for step in range(visits.max()):
            chances = policy(pulls.sum(axis=1, keepdims=True), pulls, credits)
            below = chances.cumsum(axis=1) <= rng.random((len(means), 1))
            cells, is_visited = (each, np.minimum(ACTIONS - 1, below.sum(axis=1))), step < visits
            rewards = rng.random(len(means)) < means[cells]
            pulls[cells] += is_visited
            credits[cells] += is_visited * credit(rewards, chances[cells])
        regret.append((pulls * (means.max() - means)).reshape(seeds, -1).sum(axis=1))
    return np.transpose(regret)


def draw(path: Path, run: bandits.Simulation, baselines: dict[str, np.ndarray]) -> None:
    """Lines are means over the seeds, and bands their range."""
    figure, (regret, bound, information) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")

    def band(panel: plt.Axes, curves: np.ndarray, color: str, **style: str) -> None:
        panel.plot(run.rounds, curves.mean(axis=0), color=color, **style)
        panel.fill_between(run.rounds, curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)

    for k, distinct in enumerate(DISTINCT):
        band(regret, run.regret[k], f"C{k}", label=f"{distinct} best action{'s' * (distinct > 1)}")
        band(bound, run.bound[k], f"C{k}")
        band(bound, run.policy_regret[k], f"C{k}", ls=":")
        band(information, run.information[k], f"C{k}")
        information.axhline(np.log(distinct), color=f"C{k}", ls=":")
    for (label, curves), dashes in zip(baselines.items(), ("--", "-.", ":"), strict=True):
        band(regret, curves, "0.3", label=label, ls=dashes)
    figure.legend(loc="outside lower center", ncols=7, frameon=False)
    regret.set(title="Total regret")
    bound.axhline(GAP, color="0.3", lw=0.8)
    bound.set(title="Bound on regret per round (dotted: true)", xscale="log", yscale="log")
    information.set(title="Mutual information (dotted: best policy)")
    for panel in figure.axes:
        panel.set(xlabel="round")
        panel.spines[["top", "right"]].set_visible(False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=110)
    print(f"Drew {path}.")


def spread(values: np.ndarray, form: str) -> str:
    return f"{values.mean():{form}} ± {values.std(ddof=min(1, len(values) - 1)):{form}}"


def settled(rounds: np.ndarray, is_good: np.ndarray) -> str:
    """The first checkpoint from which something stays true of every seed."""
    stays = np.logical_and.accumulate(is_good.all(axis=0)[::-1])[::-1]
    return f"{rounds[stays.argmax()]:,}" if stays.any() else "never"


def report(run: bandits.Simulation, baselines: dict[str, np.ndarray]) -> None:
    """Means and standard deviations over the seeds, at the last round."""
    columns = "Learner", "Total regret", "Information", "Regret per round", "Its bound"
    columns += "Bound below 1 from", f"Below {GAP} from"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for k, distinct in enumerate(DISTINCT):
        cells = [f"Shared, {distinct} best", spread(run.regret[k, :, -1], ",.0f")]
        cells += [spread(run.information[k, :, -1], ".3f")]
        cells += [spread(curves[k, :, -1], ".4f") for curves in (run.policy_regret, run.bound)]
        cells += [settled(run.rounds, run.bound[k] < limit) for limit in (0.9999, GAP)]
        print(f"| {' | '.join(cells)} |")
    for label, curves in baselines.items():
        print(f"| {label} | {spread(curves[:, -1], ',.0f')} |{' |' * 5}")
    holds = (run.policy_regret <= run.bound).all(axis=-1)
    print(f"The certificate held at every checkpoint in {holds.sum()} of {holds.size} runs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4_000_000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--figure", type=Path, default=Path("bandits.png"))
    a = parser.parse_args()
    if a.rounds < 1000 or a.seeds < 1:
        parser.error("it needs at least 1,000 rounds and one seed")
    marks = np.unique(np.geomspace(a.rounds / 1000, a.rounds, 61).round().astype(int))
    key, means = jax.random.key(0), np.stack([environment(distinct) for distinct in DISTINCT])
    run = bandits.simulate(means, marks, seeds=a.seeds, delta=DELTA, key=key)
    baselines = {label: apart(learner, marks, a.seeds) for label, learner in BASELINES.items()}
    alone = bandits.init(STATES, ACTIONS, sharing=0)
    baselines["sharing=0"] = bandits.simulate(
        means[-1], marks, seeds=a.seeds, bandit=alone, key=key
    ).regret
    report(run, baselines)
    draw(a.figure, run, baselines)


if __name__ == "__main__":
    main()

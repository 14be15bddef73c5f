"""An adversary who knows the truth, and picks whatever leaves a bound the least room."""

from typing import Any

import numpy as np

from audits.case import Trials

# How many posteriors compete. With one number for all, the bounds compile for one shape.
RIVALS = 8


def lower(bound: Any, truth: Any) -> Trials:
    """`Trials.upper` for a lower bound on a loss in [0, 1]."""
    bound = np.asarray(bound, np.float64)
    return Trials(truth - bound, bound <= 0)


def worst(trials: Trials) -> Trials:
    """For each repetition, the least room along all other axes. A NaN among them stays."""
    room, vacuous = (x.reshape(len(x), -1) for x in np.broadcast_arrays(*trials[:2]))
    return Trials(room.min(axis=1), vacuous.all(axis=1))


def jointly(*trials: Trials) -> Trials:
    """One repetition, or many, of claims that must all hold with one δ."""
    rooms, vacuous, wrong, _ = Trials.stacked(trials)
    return Trials(np.min(rooms, axis=0), np.all(vacuous, axis=0), wrong and np.min(wrong, axis=0))


def luckiest(luck: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Posteriors that are uniform on the k luckiest hypotheses, for k from 1 to all of them.

    Returns:
        The weights, of shape (repetitions, `RIVALS`, hypotheses), and each one's KL from uniform.
    """
    hypotheses = luck.shape[1]
    sizes = np.geomspace(1, hypotheses, RIVALS).round()[:, None]
    ranks = np.argsort(np.argsort(-luck, axis=1), axis=1)
    return (ranks[:, None] < sizes) / sizes, np.log(hypotheses / sizes[:, 0])


def averaged(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each posterior's average of one number in [0, 1] for each hypothesis."""
    return np.clip(np.einsum("rkh,rh->rk", weights, values), 0, 1)

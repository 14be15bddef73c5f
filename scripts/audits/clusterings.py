"""Co-clustering of tables and clustering of graphs, judged on every entry."""

from functools import partial

import jax
import numpy as np
from scipy.special import softmax

from audits._problems import binary
from audits._worlds import Outcomes, Sample, World, fitted
from audits.case import DELTA, Trials
from pbjax.estimators import CoClustering, GraphClustering
from pbjax.models import coclustering
from pbjax.models.coclustering import Clustering, Ratings

_SHAPE, _NODES, _STARS = (20, 12), 16, np.arange(1, 6)
_ENTRIES = np.indices(_SHAPE).reshape(2, -1).T
_EFFORT = {"restarts": 1, "steps": 8}


def _blocks() -> World:
    """Each rating is that of its block, or one time in five any other."""
    stars = np.array([[1, 5], [4, 2]])[tuple(_ENTRIES.T % 2)]
    return World("planted blocks", _ENTRIES, 0.75 * (stars[:, None] == _STARS) + 0.05, _STARS)


def _shy_users() -> World:
    """Most users agree. Those with a single entry, who are often unseen, rate the other way."""
    shy = np.column_stack([_SHAPE[0] + np.arange(_SHAPE[1]), np.arange(_SHAPE[1])])
    chance = np.r_[_ENTRIES[:, 1], shy[:, 1] + 1] % 2
    return binary("users who are seldom seen", np.vstack([_ENTRIES, shy]), chance)


def _communities(name: str, pairs: np.ndarray, chances: list[list[float]]) -> World:
    return binary(name, pairs, np.array(chances)[tuple(pairs.T % 2)])


BLOCKS, SHY_USERS = _blocks(), _shy_users()
NOISE = binary("a table of pure noise", _ENTRIES, 0.5)
UNDIRECTED = _communities(
    "two communities, with loops", np.argwhere(np.tri(_NODES)), [[0.9, 0.1], [0.1, 0.9]]
)
DIRECTED = _communities(
    "edges from one community to another", np.argwhere(np.ones((_NODES, _NODES))), [[0, 1], [0, 0]]
)


table = partial(fitted, CoClustering, {"n_clusters": (2, 2), **_EFFORT})
coins = partial(fitted, CoClustering, {"n_clusters": (2, 2), "labels": (0, 1), **_EFFORT})
largest = partial(fitted, CoClustering, {"n_clusters": (3, 3), **_EFFORT})
graph = partial(fitted, GraphClustering, {"n_clusters": 2, **_EFFORT})


def _trained(sample: Sample) -> tuple[Clustering, Ratings, float]:
    """A posterior that overfits, its entries, and its Gibbs risk in closed form."""
    world = sample.world
    ratings = Ratings(sample.X, sample.y, shape=_SHAPE, labels=world.labels, groups="independent")
    key = jax.random.key(sample.seed())
    (start,) = coclustering.initial_clusterings(ratings, (3, 3), key=key, restarts=1)
    posterior = coclustering.block_updates(start, ratings, 8.0, steps=8)
    factors = (softmax(logits, axis=-1) for logits in (*posterior.assignments, posterior.cells))
    predicted = np.einsum("ia,jb,abl->ijl", *factors).reshape(len(_ENTRIES), -1)
    losses = abs(np.subtract.outer(world.labels, world.labels))
    return posterior, ratings, np.vdot(predicted @ losses, world.joint)


def by_parts(sample: Sample) -> Outcomes:
    posterior, ratings, truth = _trained(sample)
    certificate = coclustering.certify_clustering(posterior, ratings, delta=DELTA)
    yield "`certify_clustering`", Trials.of(certificate, truth)


def prior_of_the_same_entries(sample: Sample) -> Outcomes:
    posterior, ratings, truth = _trained(sample)
    certificate = coclustering.certify_clustering(posterior, ratings, delta=DELTA, prior=posterior)
    name = "`certify_clustering` with a prior that was trained on the same entries"
    yield name, Trials.of(certificate, truth)


CASES = [
    BLOCKS.case(
        600,
        table(shape=_SHAPE),
        table(loss="squared", predictor="gibbs", bound="empirical_bernstein"),
        table(predictor="median"),
        table(prior="learned", loss="zero_one"),
        repetitions=200,
    ),
    NOISE.case(200, coins(prior="learned"), coins(beta="validation"), repetitions=200),
    NOISE.case(200, largest(choose_clusters=True, labels=(0, 1)), repetitions=30),
    BLOCKS.case(500, largest(choose_clusters=True), repetitions=200),
    SHY_USERS.case(300, coins(), coins(prior="learned"), repetitions=40),
    UNDIRECTED.case(300, graph(n_nodes=_NODES), repetitions=300),
    UNDIRECTED.case(400, graph(prior="learned"), repetitions=100),
    DIRECTED.case(200, graph(directed=True, loss="absolute", predictor="gibbs"), repetitions=300),
    NOISE.case(120, by_parts, repetitions=1000, quick=50),
    NOISE.case(100, prior_of_the_same_entries, repetitions=100, quick=20, planted=True),
]

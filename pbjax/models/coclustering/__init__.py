"""Co-clustering of a table, or clustering of a graph, to predict entries that were not observed.

`pbjax.estimators.CoClustering` runs all of this. Use these parts to train in another way.
"""

from pbjax.models.coclustering._clustering import (
    Clustering,
    block_updates,
    certify_clustering,
    gibbs_risk,
    objective,
)
from pbjax.models.coclustering._ratings import Ratings
from pbjax.models.coclustering._training import initial_clusterings

__all__ = [
    "Clustering",
    "Ratings",
    "block_updates",
    "certify_clustering",
    "gibbs_risk",
    "initial_clusterings",
    "objective",
]

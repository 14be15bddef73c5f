"""Contextual bandits: a learner with a regret certificate, and certified policies from logs."""

from pbjax.models.bandits._log import CertifiedPolicy
from pbjax.models.bandits._offline import certify_policy, learn_policy
from pbjax.models.bandits._online import Bandit, act, init, update
from pbjax.models.bandits._regret import certify_regret
from pbjax.models.bandits._simulation import Simulation, simulate
from pbjax.models.bandits._softmax import SoftmaxPolicy, learn_softmax_policy

__all__ = [
    "Bandit",
    "CertifiedPolicy",
    "Simulation",
    "SoftmaxPolicy",
    "act",
    "certify_policy",
    "certify_regret",
    "init",
    "learn_policy",
    "learn_softmax_policy",
    "simulate",
    "update",
]

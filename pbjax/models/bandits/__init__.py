"""Contextual bandits: a learner with a regret certificate, and certified policies from logs."""

from pbjax.models.bandits._bandit import Bandit, act, init, update
from pbjax.models.bandits._policies import (
    CertifiedPolicy,
    SoftmaxPolicy,
    certify_policy,
    learn_policy,
    learn_softmax_policy,
)
from pbjax.models.bandits._regret import Simulation, certify_regret, simulate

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

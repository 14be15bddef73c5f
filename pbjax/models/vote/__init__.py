"""Weighted majority votes."""

from pbjax.models.vote._alignment import align
from pbjax.models.vote._dirichlet import DirichletVote, certify_dirichlet
from pbjax.models.vote._dirichlet_risk import dirichlet_risk
from pbjax.models.vote._ensemble import Vote, certify_ensemble
from pbjax.models.vote._moments import Moments

__all__ = [
    "DirichletVote",
    "Moments",
    "Vote",
    "align",
    "certify_dirichlet",
    "certify_ensemble",
    "dirichlet_risk",
]

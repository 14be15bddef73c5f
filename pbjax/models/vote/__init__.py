"""Weighted majority votes."""

from pbjax.models.vote._dirichlet import DirichletVote, certify_dirichlet, dirichlet_risk
from pbjax.models.vote._ensemble import Moments, align, certify_ensemble
from pbjax.models.vote._voters import Vote

__all__ = [
    "DirichletVote",
    "Moments",
    "Vote",
    "align",
    "certify_dirichlet",
    "certify_ensemble",
    "dirichlet_risk",
]

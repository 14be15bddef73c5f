"""Models: each supplies an empirical risk and a KL to the shared bounds, `minimize` and ledger."""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use

if TYPE_CHECKING:
    from pbjax.models import (
        bandits,
        coclustering,
        compression,
        density,
        finite,
        gp,
        linear,
        neural,
        vote,
    )

__all__ = [
    "bandits",
    "coclustering",
    "compression",
    "density",
    "finite",
    "gp",
    "linear",
    "neural",
    "vote",
]

__getattr__, __dir__ = on_first_use(__name__, {name: name for name in __all__})

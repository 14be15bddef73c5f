"""pbjax's files."""

from pbjax.storage._archive import replacing
from pbjax.storage._loading import TableModel, load

__all__ = ["TableModel", "load", "replacing"]

"""Saving and loading, as zip archives of JSON and arrays whose layout follows type annotations.

A dataclass that inherits `Stored` can be saved, and `load` opens any such file. It runs no code
from the file, so a user's own containers come back as dictionaries, which `restored` rebuilds.
"""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use
from pbjax.storage._archive import FilePath as FilePath
from pbjax.storage._archive import NewerFormatError as NewerFormatError
from pbjax.storage._archive import parse_document as parse_document
from pbjax.storage._archive import replacing as replacing
from pbjax.storage._codec import Json as Json
from pbjax.storage._codec import Labels as Labels
from pbjax.storage._codec import RawArray as RawArray
from pbjax.storage._codec import StoredAs as StoredAs
from pbjax.storage._codec import Variants as Variants
from pbjax.storage._loading import Format as Format
from pbjax.storage._loading import Stored as Stored
from pbjax.storage._loading import TableModel as TableModel
from pbjax.storage._loading import certificates_in as certificates_in
from pbjax.storage._loading import load
from pbjax.storage._loading import read_certificate as read_certificate
from pbjax.storage._loading import require_match as require_match
from pbjax.storage._loading import table_model as table_model

if TYPE_CHECKING:
    from pbjax.storage._trees import restored

# The other names serve pbjax's own models and commands, and may change.
__all__ = ["load", "restored"]

# Pytrees need JAX. Reading and verifying a certificate does not.
__getattr__, __dir__ = on_first_use(__name__, {"restored": "_trees"})

"""pbjax's files. Each is a zip archive of JSON and arrays, whose layout follows from annotations.

A dataclass that inherits `Stored` has a file, and `load` opens any of them. Loading runs no code
from the file, so a user's own containers come back as dictionaries, which `restored` rebuilds.
"""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use
from pbjax.storage._archive import FilePath, NewerFormatError, parse_document, replacing
from pbjax.storage._codec import Json, Labels, RawArray, StoredAs, Variants
from pbjax.storage._loading import (
    Format,
    Stored,
    TableModel,
    certificates_in,
    load,
    read_certificate,
    require_match,
    table_model,
)

if TYPE_CHECKING:
    from pbjax.storage._trees import restored

__all__ = [
    "FilePath",
    "Format",
    "Json",
    "Labels",
    "NewerFormatError",
    "RawArray",
    "Stored",
    "StoredAs",
    "TableModel",
    "Variants",
    "certificates_in",
    "load",
    "parse_document",
    "read_certificate",
    "replacing",
    "require_match",
    "restored",
    "table_model",
]

# Pytrees need JAX. Reading and verifying a certificate does not.
__getattr__, __dir__ = on_first_use(__name__, {"restored": "_trees"})

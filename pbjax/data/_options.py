"""What the caller says about a file, checked once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pbjax.data._errors import DataError
from pbjax.data._names import find_column

_SPELLED = {
    "tab": "\t",
    r"\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "point": ".",
}


@dataclass
class Options:
    """The keyword arguments of `read_table`, with spelled-out marks such as "tab" resolved.

    Attributes:
        labels: Columns that stay text, and in which a word such as NA is a name and not a gap.
        last_is_label: Whether the last column that is not in `text` is such a column.
        usual_decimal: The mark to take if the numbers of delimited text leave it in doubt.
    """

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    keep_last: bool = False
    text: Collection[str] = ()
    expected: Sequence[str] = ()
    labels: Collection[str] = ()
    last_is_label: bool = False
    usual_decimal: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            self.separator = _SPELLED.get(self.separator.lower(), self.separator)
            if self.separator != "::" and (len(self.separator) != 1 or self.separator in '"\r\n\0'):
                raise DataError(
                    f"--separator must be one character, ::, tab or space, not {self.separator!r}"
                )
        if self.decimal is not None:
            self.decimal = _SPELLED.get(self.decimal.lower(), self.decimal)
            if self.decimal not in (".", ","):
                raise DataError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise DataError(f"--encoding {self.encoding!r} is not a known encoding") from None
        if isinstance(self.text, str):
            self.text = (self.text,)
        self.expected = tuple(self.expected)

    def text_columns(self, names: Sequence[str]) -> set[str]:
        """Returns those of `names` that must stay text."""
        return _found(names, self.text) | self.label_columns(names)

    def label_columns(self, names: Sequence[str]) -> set[str]:
        """Returns those of `names` that hold labels."""
        text = _found(names, self.text)
        others = [name for name in names if name not in text]
        return {*_found(names, self.labels), *(others[-1:] if self.last_is_label else ())}


def _found(names: Sequence[str], keys: Collection[str]) -> set[str]:
    return {name for key in keys if (name := find_column(names, key)) is not None}

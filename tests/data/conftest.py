import pandas as pd
import pytest

from pbjax.data import read_table


@pytest.fixture
def read(tmp_path):
    """Saves text or bytes under a name that gives no hint of the format, and reads the file."""

    def save_and_read(content, **options):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return save_and_read


@pytest.fixture
def columns(read):
    """Like `read`, but returns a list for each column, with None for a missing value."""

    def as_lists(content, **options):
        lists = read(content, **options).frame.to_dict("list")
        return {name: [None if pd.isna(v) else v for v in cells] for name, cells in lists.items()}

    return as_lists

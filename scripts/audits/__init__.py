"""The cases of `scripts/audit.py`. Each module but `case` lists its own in `CASES`."""

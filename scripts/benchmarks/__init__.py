"""The parts of `benchmark.py` and `svm_table.py`."""

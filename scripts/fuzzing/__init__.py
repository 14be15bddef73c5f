"""Damaged files for pbjax's readers: how they are made, and what must become of them."""

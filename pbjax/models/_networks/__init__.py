"""Shared by certified and compressed networks: the model, its weights, and checks for leakage."""

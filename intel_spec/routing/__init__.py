"""Decides which engine runs a model, from facts alone."""

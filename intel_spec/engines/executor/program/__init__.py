"""Turns a forward pass into the executor's flat list of operations."""

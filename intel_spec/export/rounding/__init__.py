"""Rounds the float weights of a graph to INT8 or INT4, with no data."""

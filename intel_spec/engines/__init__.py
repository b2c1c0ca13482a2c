"""Runners, one for each engine, and the choice between them."""

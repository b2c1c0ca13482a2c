"""Trains a drafting head on the hidden states of its target."""

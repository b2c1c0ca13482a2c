"""Guesses from a drafting head, which reads the hidden states of the target."""

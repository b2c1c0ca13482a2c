"""The recipe that tunes a model to read and write pairs of tokens."""

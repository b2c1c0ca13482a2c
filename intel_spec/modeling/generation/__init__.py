"""The conventions of transformers' `generate`."""

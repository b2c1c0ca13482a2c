"""Drafting heads in torch, computed from their descriptions."""

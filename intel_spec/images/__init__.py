"""Reads images, and cuts them as a vision encoder expects."""

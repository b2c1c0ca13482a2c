"""The chat page that a language model's server has at its root."""

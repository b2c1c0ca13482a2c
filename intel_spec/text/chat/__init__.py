"""From messages and tools to a prompt, with nothing of them lost on the way."""

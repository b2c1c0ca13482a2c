"""Tool calls: reading them from a reply, writing them into a prompt, and holding them to rules."""

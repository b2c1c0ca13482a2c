"""How far to draft, and what passes cost."""

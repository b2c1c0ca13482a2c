"""One target over several processes, each with a card and a share of every matrix."""

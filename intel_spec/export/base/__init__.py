"""What every step of an export needs: precisions, the cache, and checks of room and weights."""

"""What shapes a draft: pruning scores, healing, and the choice of a head."""

"""What the runners with a paged cache share."""

"""What all engines share: their account of themselves, paged caches, heads and conformance."""

"""Models on disk and on the hub: finding, checking and safely replacing them."""

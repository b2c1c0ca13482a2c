"""A model's weights in the executor's panels, and the file that keeps them."""

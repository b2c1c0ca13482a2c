"""Each kind of layer, as its data and as the one forward pass that every engine runs."""

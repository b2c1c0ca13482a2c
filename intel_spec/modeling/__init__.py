"""The public model classes, which translate the conventions of transformers."""

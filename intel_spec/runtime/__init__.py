"""Sessions: what opens a pair of models, and owns each request from its prompt to its answer."""

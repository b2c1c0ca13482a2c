"""The runner on our own executor, for described models with integer weights on a CPU."""

"""PyTorch with static shapes: Gaudi, XPU, and any CPU."""

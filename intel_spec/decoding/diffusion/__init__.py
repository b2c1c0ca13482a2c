"""Block diffusion, which writes a block of tokens by revealing its masks step by step."""

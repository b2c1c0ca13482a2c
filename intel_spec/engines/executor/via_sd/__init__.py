"""VIA-SD (Xian et al., 2026), which is lossy: some of the target's layers judge most guesses."""

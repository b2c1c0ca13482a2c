"""Models on disk: their folders, their configs, and how a bundle is written safely."""

"""Prefixes on disk, which outlive the process."""

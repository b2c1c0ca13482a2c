"""Runners on OpenVINO: paged on a CPU or a GPU, static on the NPU."""

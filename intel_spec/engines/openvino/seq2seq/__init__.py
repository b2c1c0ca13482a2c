"""Encoder-decoders on OpenVINO, whose own rewrite to paged attention gets them wrong."""

"""The C++ OpenVINO extension, and the graph rewrite that puts it in."""

"""The direct exporter, which builds a described model's IR without tracing or torch."""

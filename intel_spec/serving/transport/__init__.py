"""What every route has of HTTP: listening, limits, bodies, streams and errors."""

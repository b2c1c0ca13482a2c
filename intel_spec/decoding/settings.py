"""What both the options and the decoders must know. It imports nothing, so that --help is quick."""

from typing import Literal

Strategy = Literal[
    "sequential", "low_confidence_static", "low_confidence_dynamic", "entropy_bounded"
]
PIPO_THRESHOLD = 0.95  # of the confidence from which a second token stays, as its makers evaluate

"""Sound files in, transcripts out."""

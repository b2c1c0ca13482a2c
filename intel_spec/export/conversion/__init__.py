"""The way from a checkpoint to the files of one exported model."""

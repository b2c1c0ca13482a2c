"""Readers, which give a file's weights by the checkpoint's names, mapped and checked."""

"""The loop and its rules. Nothing here knows a device or a file."""

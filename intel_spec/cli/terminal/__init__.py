"""What the commands read from a terminal or a pipe, and print there."""

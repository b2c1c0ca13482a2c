"""What `intel-spec chat` reads, remembers and answers."""

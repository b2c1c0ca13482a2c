"""Users' text: from files, to tokens, and back."""

"""What a caller asks for. Each option is checked, and each rule written, here alone."""

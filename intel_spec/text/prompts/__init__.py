"""Files and data sets of the user's own prompts."""

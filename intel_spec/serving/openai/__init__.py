"""OpenAI's wire protocol: its bodies, routes and answers."""

"""OpenAI's Responses API, as a translation to a chat completion and back."""

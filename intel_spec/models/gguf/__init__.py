"""GGUF files, as llama.cpp writes them: their config, their tokenizer and their weights."""

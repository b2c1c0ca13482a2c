"""Beginnings of requests, which the target completes when the user gives no dataset."""

_BEGINNINGS = (
    "Write a Python function that",
    "Explain why",
    "A shop sells",
    "Summarize this news report.\n\n",
    "What is the difference between",
    "Write a short story about",
    "Fix the bug in this code:\n```python\ndef",
    "Who was",
    "Translate into English: Die",
    "Write an email to",
    "Solve step by step: if",
    "How do I",
    "Answer from this passage. Passage: In",
    "Give me some advice on",
    "Write a JavaScript function to",
    "When did",
    "I am planning",
    "Rewrite this paragraph more clearly: The",
    "Each day a",
    "Describe how",
    "Implement this:\n```python\nimport",
    "What are the main causes of",
    "Pretend that you are",
    "List five",
    "Write an SQL query that",
    "Where is",
    "Translate into French: We",
    "What is the probability that",
    "My friend thinks that",
    "Write a blog post on",
    "Give the key points of this text: Researchers",
)


def opener(number: int) -> str:
    return _BEGINNINGS[number % len(_BEGINNINGS)]

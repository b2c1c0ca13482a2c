"""What the target is asked when the user gives no dataset. It completes the beginnings itself."""

# Only the report reads these, so that no draft is trained or chosen on them.
REQUESTS = (
    "Tell me how a rainbow forms.",
    "In Python, count the words of a file and print the ten commonest.",
    "A train covers 180 km in 2 hours. How far does it get in 5? Show your steps.",
    "Draft a note that asks a neighbour to water my plants.",
    "Put this in plain words: the meeting is deferred pending the arrival of the figures.",
    "Which is better for a first pet, a cat or a rabbit?",
    "Make up the opening of a tale about a clockmaker.",
    "Say in Spanish: the library opens at nine and closes at six.",
)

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

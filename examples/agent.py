"""A smolagents agent that calls one local tool, through `intel-spec serve`.

pip install "smolagents[openai]"
intel-spec serve -m out &
python examples/agent.py
"""

import argparse
import os
from typing import Any

from smolagents import OpenAIServerModel, ToolCallingAgent, tool

# The library's own prompt is long, and small models copy its examples.
_INSTRUCTIONS = (
    "Solve the task with the functions. Call one at a time. "
    "Once you have seen an observation, call final_answer with it."
)


@tool
def count_letter(word: str, letter: str) -> int:
    """Counts how often a letter occurs in a word.

    Args:
        word: The word to search.
        letter: The letter to count.
    """
    return word.lower().count(letter.lower())


def ask(task: str, url: str, name: str, **client_options: Any) -> Any:
    key = os.environ.get("INTEL_SPEC_API_KEY", "none")
    model = OpenAIServerModel(
        name,
        url,
        key,
        client_kwargs=client_options,
        temperature=0,
        max_tokens=200,
        parallel_tool_calls=False,
    )
    agent = ToolCallingAgent([count_letter], model, max_steps=4)
    agent.prompt_templates["system_prompt"] = _INSTRUCTIONS
    return agent.run(task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An agent with one local tool.")
    parser.add_argument("task", nargs="?", default="How often is the letter r in strawberry?")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="out")
    arguments = parser.parse_args()
    print(ask(arguments.task, arguments.url, arguments.model))

"""Fill-in-the-middle prompts."""

from collections.abc import Sequence

from intel_spec.errors import UsageError
from intel_spec.text.tokenizer import Tokenizer

# StarCoder's spelling, and Qwen-Coder's.
_FORMS = ("<{}>", "<|{}|>")
_ENDS = ("endoftext", "fim_pad", "file_sep", "repo_name", "fim_prefix")


def encode_infill(
    tokenizer: Tokenizer, prefix: Sequence[int], suffix: str
) -> tuple[list[int], list[int]]:
    """Returns the prompt, and the tokens that end the middle."""
    added = tokenizer.added
    for form in _FORMS:
        names = [form.format(f"fim_{part}") for part in ("prefix", "suffix", "middle")]
        if added.keys() >= set(names):
            first, second, third = (added[name] for name in names)
            ends = (each.format(name) for each in _FORMS for name in _ENDS)
            prompt = [first, *prefix, second, *tokenizer.encode_parts([suffix]), third]
            return prompt, [added[name] for name in ends if name in added]
    raise UsageError(
        "This model has no fill-in-the-middle tokens. Drop suffix, or use a code model."
    )

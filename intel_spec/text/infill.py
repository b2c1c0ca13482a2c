"""Fill-in-the-middle prompts."""

from typing import Any

from intel_spec.errors import UsageError

# StarCoder's spelling, and Qwen-Coder's.
_FORMS = ("<{}>", "<|{}|>")
_ENDS = ("endoftext", "fim_pad", "file_sep", "repo_name", "fim_prefix")


def encode_infill(tokenizer: Any, prefix: list[int], suffix: str) -> tuple[list[int], set[int]]:
    """The prompt, and the tokens that end the middle."""
    added = tokenizer.get_added_vocab()
    for form in _FORMS:
        marks = [added.get(form.format(f"fim_{part}")) for part in ("prefix", "suffix", "middle")]
        if None not in marks:
            after = tokenizer.encode(suffix, add_special_tokens=False, split_special_tokens=True)
            ends = {added.get(each.format(name)) for each in _FORMS for name in _ENDS} - {None}
            return [marks[0], *prefix, marks[1], *after, marks[2]], ends
    raise UsageError(
        "This model has no fill-in-the-middle tokens. Drop suffix, or use a code model."
    )

"""Whether a draft can guess for a target, judged without their weights."""

from intel_spec.errors import UsageError
from intel_spec.export.sources import Source
from intel_spec.text.tokenizer import has_tokenizer, load_tokenizer


def check_pair(target: Source, draft: Source, trust_remote_code: bool = False) -> None:
    """Tokens that only one side has are harmless. An id with two meanings is not."""
    if draft.folder.config.get("is_encoder_decoder"):
        raise UsageError(f"{draft.name} is an encoder-decoder. Use a causal model as the draft.")
    if not (has_tokenizer(target.folder.path) and has_tokenizer(draft.folder.path)):
        return
    theirs, ours = (
        {index: token for token, index in vocabulary.items()}
        for source in (draft, target)
        for vocabulary in [load_tokenizer(source.folder.path, trust_remote_code).get_vocab()]
    )
    if differing := [index for index, token in theirs.items() if ours.get(index, token) != token]:
        first = min(differing)
        raise UsageError(
            f"{draft.name} has another tokenizer than {target.name}: id {first} is "
            f"{theirs[first]!r} there and {ours[first]!r} here. Use a draft of the same family."
        )

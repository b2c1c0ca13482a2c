"""Rebuilds the tokenizer that a GGUF file holds."""

from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import Json

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_LONGEST_TOKEN = 256  # of SentencePiece, since every cut of every token is tried
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A file only names the way in which its text is split into words.
_PATTERNS = {
    "llama-bpe": _WORDS + r"\p{N}{1,3}" + _REST,
    "qwen2": _WORDS + r"\p{N}" + _REST,
    "deepseek-r1-qwen": _WORDS + r"\p{N}" + _REST,
    "lfm2": _WORDS + r"\p{N}{1,3}" + _REST,
    # Here an accent stays with its letter.
    "qwen35": _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    + r"\p{N}"
    + _REST.replace("L}", r"L}\p{M}"),
    "gpt-4o": rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|"
    + r"\p{N}{1,3}"
    + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"),
}
_WHOLE_WORDS = "llama-bpe", "lfm2"  # these look a word up before they merge, and begin with a BOS


def tokenizer_of(metadata: Json) -> tuple[Tokenizer, Json]:
    """Returns the tokenizer, and the entries of its tokenizer_config.json."""
    given = {k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items() if "tokenizer" in k}
    if (kind := given.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise UndescribedError(f"its tokenizer is of the kind {kind}")
    tokens: list[str] = given["tokens"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    ids = {role: given.get(f"{name}_token_id") for role, name in _ROLES.items()}
    config: Json = {f"{role}_token": tokens[n] for role, n in ids.items() if n is not None}
    tokenizer = (_byte_level if kind == "gpt2" else _sentence_piece)(given, vocabulary)
    types = given.get("token_type", ())
    tokenizer.add_tokens(
        [
            AddedToken(token, special=each != _USER_DEFINED, normalized=False)
            for token, each in zip(tokens, types, strict=False)
            if each in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if given.get("add_bos_token", kind == "llama" or given.get("pre") in _WHOLE_WORDS):
        first = config["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            [first, "$A"], None, [(first, ids["bos"])]
        )
    prefix = "tokenizer.chat_template"
    templates = [
        {"name": name.removeprefix(prefix).lstrip(".") or "default", "template": text}
        for name, text in given.items()
        if name.startswith(prefix) and isinstance(text, str)
    ]
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates or None}
    return tokenizer, config


def _byte_level(given: Json, vocabulary: dict[str, int]) -> Tokenizer:
    name, merges = given.get("pre"), [tuple(each.split(" ", 1)) for each in given["merges"]]
    if name in _PATTERNS:
        steps = [pre_tokenizers.Split(Regex(_PATTERNS[name]), "isolated")]
    elif name in ("smollm", "gpt-2"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    else:
        raise UndescribedError(f"its tokenizer splits words in the way {name!r}")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in _PATTERNS)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(given: Json, vocabulary: dict[str, int]) -> Tokenizer:
    """Without a list of merges, any two tokens that spell a third merge, the best scored first."""
    listed = given["merges"] if given["model"] == "gemma4" else ()
    if not listed and any(len(token) > _LONGEST_TOKEN for token in vocabulary):
        raise UndescribedError(f"its tokenizer has a token of over {_LONGEST_TOKEN} characters")
    merges = [tuple(each.split(" ", 1)) for each in listed] or [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda each: -given["scores"][vocabulary[each]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    spaced = [normalizers.Replace(" ", "▁")]
    unspaced: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if given.get("add_space_prefix", True):
        spaced.insert(0, normalizers.Prepend("▁"))
        unspaced.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(spaced)
    tokenizer.decoder = decoders.Sequence(unspaced)
    return tokenizer

"""The ways to split a text into words before BPE, which a GGUF file only names."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_ACCENTED_WORDS = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SLASHED_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


@dataclass(frozen=True)
class Splitting:
    """A splitting is a list of patterns, each of which cuts the pieces of the one before."""

    patterns: tuple[str, ...]
    ends_as_gpt2: bool = False  # with GPT-2's own pattern
    takes_whole_words: bool = False  # which it looks up before it merges
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.ends_as_gpt2)
        return pre_tokenizers.Sequence([*steps, as_bytes])


def _any_of(*kinds: str) -> tuple[str]:
    return ("|".join([*kinds, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]),)


_LLAMA3 = _any_of(_WORDS, _DIGITS, _SIGNS)
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling": Splitting((), ends_as_gpt2=True),
    "smollm starcoder refact minerva-7b": Splitting((_DIGIT,), ends_as_gpt2=True),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 midm-2.0": Splitting(
        _LLAMA3, takes_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Splitting(_LLAMA3),  # Phi-4, Granite 4 and SmolLM3
    "glm4 glm5": Splitting(_LLAMA3, takes_whole_words=True),
    "minicpm5": Splitting((_DIGITS, *_any_of(_WORDS, r"\p{N}+", _SIGNS)), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen": Splitting(_any_of(_WORDS, _DIGIT, _SIGNS)),
    "qwen35": Splitting(_any_of(_ACCENTED_WORDS, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": Splitting(_any_of(_WORDS, _DIGIT, r" ?[^\s\p{L}\p{N}]+")),
    "gpt-4o llama4": Splitting(
        _any_of(*(f"{each}{_ENDINGS}?" for each in _CASED_WORDS), _DIGITS, _SLASHED_SIGNS)
    ),
    "tekken pixtral": Splitting(
        _any_of(*_CASED_WORDS, _DIGIT, _SLASHED_SIGNS), takes_whole_words=True, adds_bos=True
    ),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
# Files from before the key are known by their architecture, where that has only one way.
BY_ARCHITECTURE = {"starcoder2": "starcoder", "qwen2": "qwen2"}

"""Rebuilds the tokenizer that a GGUF file holds."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from intel_spec.models.families.config import UndescribedError
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.gguf.splitting import BY_ARCHITECTURE, SPLITTINGS, Splitting
from intel_spec.models.storage.bundle import Json

_CONTROLS = frozenset({TokenType.UNKNOWN.value, TokenType.CONTROL.value})
_ADDED = _CONTROLS | {TokenType.USER_DEFINED.value}
_LONGEST_TOKEN = 256  # of SentencePiece, since every cut of every token is tried
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_USUAL_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # of SentencePiece
# A file names few of the tokens that end an answer. Like llama.cpp, we know the others by sight.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<|call|>", "<|return|>", "<eos>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
)
# These serve encoders or other kinds of tokenizer, or tidy a decoded text, which we never do.
_INERT = (
    r".*_token_id|token_type_count|add_(sep|cls|mask|padding|unknown)_token|clean_spaces"
    r"|remove_extra_whitespaces|precompiled_charsmap|pre|scores|merges|add_space_prefix"
)


class Vocabulary:
    """A file's tokens, with their types and their roles."""

    def __init__(self, metadata: Json) -> None:
        self._metadata, self._given = metadata, Keys(metadata, "tokenizer.ggml")
        given = self._given
        if (kind := given.get("model")) not in ("gpt2", "llama", "gemma4"):
            raise given.unknown("model")
        self._kind: str = kind
        self._tokens: list[str] = given.array("tokens", [str])
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        types = (
            given.array("token_type", [int], len(self._tokens)) if given.get("token_type") else []
        )
        # By id, whether each token that is matched before any other is a control token.
        self._added = {
            n: each in _CONTROLS
            for n, each in enumerate(types[: len(self._tokens)])
            if each in _ADDED
        }
        self._added |= {self._ids[each]: True for each in _ENDS if each in self._ids}

    def token_ids(self) -> Json:
        """Gives the entries of a generation config that name tokens."""
        # In gpt-oss, <|end|> only closes a message, and another may follow.
        goes_on = "<|end|>" if "<|return|>" in self._ids else None
        ends = [self._id(role) for role in ("eos", "eot", "eom")] + self._listed("eos_token_ids")
        ends += [self._ids.get(each) for each in _ENDS if each != goes_on]
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": list(dict.fromkeys(n for n in ends if n is not None)) or None,
            "suppress_tokens": self._listed("suppress_tokens") or None,
        }

    def tokenizer_config(self) -> Json:
        prefix = "tokenizer.chat_template"
        templates = [
            {"name": name.removeprefix(prefix).lstrip(".") or "default", "template": text}
            for name, text in self._metadata.items()
            if name.startswith(prefix) and isinstance(text, str)
        ]
        ids = {role: self._id(name) for role, name in _ROLES.items()}
        return {f"{role}_token": self._tokens[n] for role, n in ids.items() if n is not None} | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": templates or None,
        }

    def tokenizer(self) -> Json:
        """The library writes only the small parts, since it takes a second to index the others."""
        if self._kind == "gpt2":
            splitting = self._splitting()
            empty, adds_bos = self._byte_level(splitting), splitting.adds_bos
        else:
            empty, adds_bos = self._sentence_piece(), True
        adds_bos = self._given.get("add_bos_token", adds_bos) or self._kind == "gemma4"
        first = [self._needed("bos")] if adds_bos else []
        last = [self._needed("eos")] if self._given.get("add_eos_token") else []
        if first or last:
            named = [(each, self._ids[each]) for each in {*first, *last}]
            empty.post_processor = processors.TemplateProcessing([*first, "$A", *last], None, named)
        entries: Json = json.loads(empty.to_str())
        merges = self._scored_merges() if self._kind == "llama" else self._listed_merges()
        entries["model"] |= {"vocab": self._ids, "merges": merges}
        self._given.ignore(f"{_INERT}|eos_token_ids|suppress_tokens")
        self._given.check_the_rest({"metaspace.prepend_scheme": ("never",)})
        return entries | {"added_tokens": self._added_tokens()}

    def _id(self, role: str) -> int | None:
        usual = _USUAL_IDS.get(role) if self._kind == "llama" else None
        token = self._given.get(name := f"{role}_token_id", usual)
        if token in (None, -1, 2**32 - 1):  # as llama.cpp spells none
            return None
        if type(token) is not int or not 0 <= token < len(self._tokens):
            raise self._given.unknown(name)
        return token

    def _needed(self, role: str) -> str:
        if (token := self._id(role)) is None:
            raise self._given.unknown(f"{role}_token_id")
        return self._tokens[token]

    def _listed(self, name: str) -> list[int | None]:
        tokens = self._given.array(name, [int]) if self._given.get(name) else []
        return [each for each in tokens if 0 <= each < len(self._tokens)]

    def _added_tokens(self) -> list[Json]:
        """Those of Phi-3 swallow the spaces after them, which its files do not say."""
        strips = self._kind == "llama" and self._metadata.get("general.architecture") == "phi3"
        return [
            dict.fromkeys(["single_word", "lstrip", "normalized"], False)
            | {"id": n, "content": self._tokens[n], "special": is_control}
            | {"rstrip": strips and self._tokens[n] not in ("<unk>", "<s>", "<|endoftext|>")}
            for n, is_control in sorted(self._added.items())
        ]

    def _splitting(self) -> Splitting:
        usual = BY_ARCHITECTURE.get(str(self._metadata.get("general.architecture")))
        if not (splitting := SPLITTINGS.get(str(self._given.get("pre", usual)))):
            raise self._given.unknown("pre")
        return splitting

    def _normalizers(self) -> list[Any]:
        given, steps = self._given, list[Any]()
        if given.get("normalizer.nfc"):
            steps.append(normalizers.NFC())
        if given.get("normalizer.strip_accents"):
            steps += [normalizers.NFD(), normalizers.StripAccents()]
        if given.get("normalizer.lowercase"):
            steps.append(normalizers.Lowercase())
        return steps

    def _byte_level(self, splitting: Splitting) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(ignore_merges=splitting.takes_whole_words))
        if steps := self._normalizers():
            tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer, tokenizer.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
        return tokenizer

    def _sentence_piece(self) -> Tokenizer:
        """With no scheme, a space goes before the text and after each control token."""
        unknown = {} if self._id("unknown") is None else {"unk_token": self._needed("unknown")}
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True, **unknown))
        self._given.only("metaspace.prepend_scheme", "never", "first", "always")
        scheme = self._given.get("metaspace.prepend_scheme")
        steps = [*self._normalizers(), normalizers.Replace(" ", "▁")]
        unspaced: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if scheme != "never" and self._given.get("add_space_prefix", self._kind == "llama"):
            unspaced.append(decoders.Strip(" ", left=1))
            if scheme:
                tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
            else:
                steps.insert(-1, normalizers.Prepend("▁"))
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Sequence(unspaced)
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges, ids = [], self._ids
        for each in self._given.array("merges", [str], least=0):
            left, _, right = each.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise UndescribedError(
                    f"its key tokenizer.ggml.merges holds {each[:60]!r}, for which it has no tokens"
                )
            merges.append((left, right))
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Any two tokens merge that spell a third which is no control, the best scored first."""
        tokens, ids = self._tokens, self._ids
        if max(map(len, tokens)) > _LONGEST_TOKEN:
            raise UndescribedError(
                f"its key tokenizer.ggml.tokens holds a token of over {_LONGEST_TOKEN} characters"
            )
        scores = self._given.array("scores", [float, int], len(tokens))
        order = sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)
        return [
            (left, right)
            for token in [tokens[n] for n in order if not self._added.get(n)]
            for cut in range(1, len(token))
            if (right := token[cut:]) in ids and (left := token[:cut]) in ids
        ]

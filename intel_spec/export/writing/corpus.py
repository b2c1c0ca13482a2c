"""Text that the target writes, for calibration, healing and the report."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from intel_spec.decoding.generation import Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Floats, Ids, Runner
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Rule, SharedNoise
from intel_spec.environment import cache_root
from intel_spec.export.base.cache import make_key
from intel_spec.export.writing.openers import REQUESTS, opener
from intel_spec.export.writing.trial import load_for_writing
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import meter, say, stage
from intel_spec.text.loading import load_tokenizer
from intel_spec.text.prompts.dataset import Entry
from intel_spec.training.heads.states import with_states
from intel_spec.training.lessons import WRITING_SHARE, Healing, Lessons
from intel_spec.training.samples import Sample, Shard

SHARD_PROMPTS = 24
_GREEDY_TOKENS = 96
# The shards of greedy answers, which come before those that calibration and training read.
_HELD_OUT, _VALIDATION = -1, -2
_PARTS = {_HELD_OUT: "held-out text", _VALIDATION: "validation text"}
_QUESTION_TOKENS, _PROMPT_TOKENS, _ANSWER_TOKENS = 56, 512, 224
_TOP_K = 32
_QUESTIONS, _ANSWERS = Filters(1.0, top_k=100), Filters(0.7, top_k=_TOP_K)
_PLACEHOLDER = "QUESTION-GOES-HERE"


class Corpus:
    """Shards are written on demand and cached, so later drafts and resumed runs reuse them."""

    def __init__(
        self,
        writer: ModelFolder,
        writer_key: str,
        entries: list[Entry] | None,
        context: int,
        trust_remote_code: bool,
        taps: tuple[Tap, ...] = (),
    ) -> None:
        """With taps, each sample comes with the target's states."""
        self._writer, self._trusted, self._taps = writer, trust_remote_code, taps
        self._tokenizer = load_tokenizer(writer.path, trust_remote_code)
        self._context = min(context, 4 * _PROMPT_TOKENS)
        self._loaded: tuple[Runner, PrefixCache] | None = None
        self._has_cut = False
        self._eos = frozenset(writer.eos_token_ids)
        self._entries = random.Random(0).sample(entries, len(entries)) if entries else []
        texts = [(entry.messages, entry.is_text) for entry in self._entries]
        self.key = make_key(writer_key, self._context, texts, _PARTS)

    def held_out(self) -> list[Sample]:
        """These greedy answers are only for reporting. A choice made on them would flatter it."""
        return self._shard(_HELD_OUT).samples

    def short_prompts(self) -> list[list[int]]:
        """These are held out too, and few enough for a quick report."""
        entries = _set_aside(self._entries)[0] or [Entry((("user", each),)) for each in REQUESTS]
        return list(map(self._encode, entries[: len(REQUESTS)]))

    def answers(
        self, runner: Runner, prompts: list[list[int]], limit: int, goes_on: Callable[[], bool]
    ) -> list[Sample]:
        """These greedy answers end where `goes_on` says so, and are not cached."""
        loop = Loop(runner, prefixes=PrefixCache(runner, 0))
        return self._run(loop, prompts, [Greedy()] * len(prompts), limit, lambda _: goes_on())

    def validation(self) -> list[Sample]:
        """These greedy answers are for choosing among drafts, such as depths or training steps."""
        return self._shard(_VALIDATION).samples

    def shards(self) -> Iterator[Shard]:
        return map(self._shard, itertools.count())

    def calibration(self, count: int | None) -> list[Sample]:
        samples = (sample for shard in self.shards() for sample in shard.samples)
        chosen = list(itertools.islice(samples, count or SHARD_PROMPTS))
        self.unload()
        return chosen

    def unload(self) -> None:
        """Frees the target's memory for the next model."""
        self._loaded = None

    def _load(self) -> tuple[Runner, PrefixCache]:
        """A shard's texts are kept, so that their states need no second pass."""
        if not self._loaded:
            runner = load_for_writing(self._writer, self._context, self._trusted, self._taps)
            kept = SHARD_PROMPTS * (_PROMPT_TOKENS + _ANSWER_TOKENS) * bool(self._taps)
            self._loaded = runner, PrefixCache(runner, kept)
        return self._loaded

    def _shard(self, index: int) -> Shard:
        file = cache_root() / "text" / self.key / f"{index}.npz"
        shard = self._text(index, file)
        if not self._taps:
            return shard
        states = file.with_name(f"{index}-{make_key(repr(self._taps))}.npy")
        return with_states(shard, states, self._load)

    def _text(self, index: int, file: Path) -> Shard:
        if shard := Shard.load(file):
            return shard
        part = _PARTS.get(index, f"text, part {index + 1}")
        with stage(f"The target writes {part}"):
            started = time.perf_counter()
            noise = Noise(0).at(-index) if index < _HELD_OUT else Noise(index + 1)
            prompts = self._prompts(index, noise.at(0))
            rules: list[Rule] = [
                Greedy() if index < 0 else SharedNoise(_ANSWERS, noise.at(1, n))
                for n in range(len(prompts))
            ]
            samples = self._write(prompts, rules, _GREEDY_TOKENS if index < 0 else _ANSWER_TOKENS)
            shard = Shard(samples, time.perf_counter() - started)
            if self._entries:  # the user's own prompts
                file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            shard.save(file)
        return shard

    def _prompts(self, index: int, noise: Noise) -> list[list[int]]:
        numbers = range(index * SHARD_PROMPTS, (index + 1) * SHARD_PROMPTS)
        if not self._entries:
            entries = self._invent(list(map(opener, numbers)), noise, _QUESTION_TOKENS)
        else:
            held_out, rest = _set_aside(self._entries)
            validation, rest = _set_aside(rest)
            rest = rest or validation  # of two prompts, one is held out and one does all else
            aside = {_HELD_OUT: held_out, _VALIDATION: validation}
            entries = aside.get(index) or [rest[n % len(rest)] for n in numbers]
        return [self._encode(entry) for entry in entries]

    def _invent(self, openers: list[str], noise: Noise, limit: int) -> list[Entry]:
        """The target goes on from the first words of a user's turn."""
        before = ""
        if template := self._tokenizer.template:
            turn = [{"role": "user", "content": _PLACEHOLDER}]
            before = template.render(turn).partition(_PLACEHOLDER)[0]
        prompts = [
            self._clip(self._tokenizer.encode(before + text, starts_text=not before))
            for text in openers
        ]
        rules = [SharedNoise(_QUESTIONS, noise.at(n)) for n in range(len(prompts))]
        entries, samples = [], self._write(prompts, rules, limit)
        for text, sample in zip(openers, samples, strict=True):
            rest = sample.tokens[-sample.answer_length :].tolist()
            question = text + self._tokenizer.decode(rest)
            entries.append(Entry((("user", question),)))
        return entries

    def _encode(self, entry: Entry) -> list[int]:
        # Cut by characters first, so that one enormous entry is not tokenized whole.
        half = 4 * _PROMPT_TOKENS
        messages = tuple((role, text[:half] + text[half:][-half:]) for role, text in entry.messages)
        tokens = replace(entry, messages=messages).encode(self._tokenizer)
        is_continued = entry.is_text or not self._tokenizer.template
        kept = tokens[: self._context // 4] if is_continued else self._clip(tokens)
        if self._entries and not self._has_cut and (kept != tokens or messages != entry.messages):
            self._has_cut = True
            say(f"  Long entries of the dataset are cut to {self._context // 4} tokens.")
        return kept

    def _clip(self, prompt: list[int]) -> list[int]:
        """Cuts the middle, so that the template's two ends stay."""
        half = max(1, self._context // 8)
        return prompt if len(prompt) <= 2 * half else prompt[:half] + prompt[-half:]

    def _write(self, prompts: list[list[int]], rules: Sequence[Rule], limit: int) -> list[Sample]:
        runner, prefixes = self._load()
        with meter(limit * len(prompts), "token") as advance:

            def goes_on(new_tokens: int) -> bool:
                advance(new_tokens)
                return True

            return self._run(Loop(runner, prefixes=prefixes), prompts, rules, limit, goes_on)

    def _run(
        self,
        loop: Loop,
        prompts: list[list[int]],
        rules: Sequence[Rule],
        limit: int,
        goes_on: Callable[[int], bool],
    ) -> list[Sample]:
        recorders = [_Recorder() for _ in prompts]
        generations = [
            loop.add(
                Task(prompt, min(limit, self._context - len(prompt)), self._eos, rule, None, to)
            )
            for prompt, rule, to in zip(prompts, rules, recorders, strict=True)
        ]
        while loop.active:
            committed = loop.step()
            for generation in generations:
                if generation.error:
                    raise generation.error
            if not goes_on(sum(map(len, committed.values()))):
                loop.close()
        return [
            Sample(np.array(generation.tokens), np.array(recorder.ids), np.array(recorder.probs))
            for generation, recorder in zip(generations, recorders, strict=True)
            if recorder.ids
        ]


def write_lessons(corpus: Corpus, healing: Healing) -> Lessons:
    held_out, validation = corpus.held_out(), corpus.validation()
    training, tokens, seconds = [], 0, 0.0
    for shard in corpus.shards():
        seconds += shard.seconds
        for sample in shard.samples:
            if not healing.tokens or tokens < healing.tokens:
                training.append(sample)
                tokens += sample.answer_length
        if healing.tokens and tokens >= healing.tokens:
            break
        if healing.minutes and seconds + shard.seconds > WRITING_SHARE * 60 * healing.minutes:
            break
    corpus.unload()
    return Lessons(held_out, validation, training, seconds)


def _set_aside(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Splits off a fifth, and at most a shard."""
    count = min(SHARD_PROMPTS, -(-len(entries) // 5))
    return entries[:count], entries[count:]


class _Recorder:
    """A processor that keeps the likeliest tokens at each position."""

    def __init__(self) -> None:
        self.ids: list[Ids] = []
        self.probs: list[Floats] = []

    def __call__(self, tokens: Sequence[int], logits: Floats) -> Floats:
        top = np.argpartition(logits, -min(_TOP_K, len(logits)))[-_TOP_K:]
        top = top[np.argsort(-logits[top], kind="stable")]
        weights = np.exp(logits - logits[top[0]])
        self.ids.append(top)
        self.probs.append(weights[top] / weights.sum())
        return logits

"""Core Ultra's NPU, through the static prefill and generate models that NPUW makes of an IR.

NPUW answers four kinds of call with wrong logits and no error. NpuRunner never makes them:

1. going back without masking the forgotten tokens;
2. going back straight after a prefill;
3. starting with one token on a request that has been used;
4. moving to a larger generate model without clearing its mask, which starts with any contents.

A recurrent state would also take in padding, so such a model gets whole chunks and single tokens.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.decoding.runner import (
    Counters,
    EncoderInput,
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    Slot,
)
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.openvino.graphs import compile_model, read_decoder
from intel_spec.engines.openvino.mending import tabulate_waves
from intel_spec.engines.openvino.stateful import PLAIN
from intel_spec.environment import compiled_cache
from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import profile_of
from intel_spec.kernels.ops import named_input
from intel_spec.models.layers.attention import Attention
from intel_spec.models.storage.room import existing_or_writable
from intel_spec.routing.info import ModelInfo
from intel_spec.routing.route import Route

_LENGTH_STEP = 64  # NPUW rounds lengths up to this
_RESERVED = (
    "NPUW_LLM_MAX_PROMPT_LEN",
    "NPUW_LLM_MIN_RESPONSE_LEN",
    "NPUW_LLM_MAX_GENERATION_TOKEN_LEN",
)
_KEEPS_PREFIXES = "NPUW_LLM_ENABLE_PREFIX_CACHING"
# NPUW's first generate model holds this many tokens plus the response length, and each next twice.
_FIRST_BUCKET = 1024
_MOST_CATCH_UP_PASSES = 8
# NPUW compiles a repeated layer once. With fewer repeats than this, its partitioning fails.
_LEAST_REPEATS = 5


class NpuRunner:
    """One slot, because requests of one compiled model share their count of cached tokens."""

    def __init__(
        self,
        compile_for: Callable[[int], ov.CompiledModel],
        limits: Limits,
        chunk: int,
        prompt_length: int,
    ) -> None:
        """`compile_for` takes the window, which is the number of tokens in each generate call."""
        self.limits = limits
        self.counters = Counters()
        [self._window] = limits.widths
        self._compile_for, self._compiled = compile_for, compile_for(self._window)
        self._request = self._compiled.create_infer_request()
        self._chunk, self._prompt_length = chunk, prompt_length
        self._capacity = prompt_length + _LENGTH_STEP - self._window
        self._slots = itertools.count()
        self._tokens: list[int] = []
        self._unmasked = 0  # how far NPUW's own copy of the mask may hold ones
        self._just_prefilled = self._was_interrupted = False

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return next(self._slots)

    def release(self, slot: Slot) -> None:
        self._tokens = []

    def warm_up(self) -> None:
        """Every shape was compiled at load."""

    def narrowed(self) -> "NpuRunner":
        """NPUW takes one window for each compiled model, and keeps one bank of weights for all."""
        limits = replace(self.limits, widths=(1,))
        return NpuRunner(self._compile_for, limits, self._chunk, self._prompt_length)

    def resumable(self, slot: Slot, length: int) -> int:
        return length if self.limits.rolls_back or length == len(self._tokens) else 0

    def remember_after(self, tokens: Collection[int]) -> None:
        """It takes no snapshots."""

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        [feed] = feeds
        tokens = [*self._tokens[: feed.start], *feed.tokens]
        done, first_logit, rows = feed.start, len(tokens) - feed.num_logits, []
        is_recurrent = not self.limits.rolls_back
        must_restart = (
            done == 0
            or self._was_interrupted
            or ((self._just_prefilled or is_recurrent) and done < len(self._tokens))
            or first_logit - done
            > (self._chunk if is_recurrent else _MOST_CATCH_UP_PASSES * self._window)
        )
        self._was_interrupted = True
        if must_restart:
            done = first_logit + 1  # only a prefill's last row can be trusted
            done = max(1, done - done % self._chunk) if is_recurrent else done
            rows.append(self._restart(tokens[:done]))
        while done < len(tokens):
            end = min(len(tokens), done + self._window, self._bucket_end(done))
            rows.append(self._generate(tokens[done:end], done))
            done = end
        self._tokens, self._was_interrupted = tokens, False
        return [HostLogits(np.concatenate(rows)[-feed.num_logits :])]

    def _restart(self, tokens: list[int]) -> Floats:
        self._unmasked = 0
        if len(tokens) == 1:
            self._request = self._compiled.create_infer_request()
            return self._generate(tokens, 0)
        self.counters.padded_tokens += -len(tokens) % self._chunk
        self._just_prefilled = True
        return self._infer(tokens, 0, [1] * len(tokens))[-1:].copy()

    def _generate(self, tokens: list[int], start: int) -> Floats:
        self.counters.padded_tokens += self._window - len(tokens)
        if start and start == self._bucket_end(start - 1):
            self._unmasked = min(self._bucket_end(start), self._capacity)
        # NPUW unmasks the new tokens itself, and refuses a one beyond their positions.
        mask = [1] * start + [0] * (max(0, self._unmasked - start) + len(tokens))
        self._unmasked, self._just_prefilled = start, False
        return self._infer(tokens, start, mask)[-len(tokens) :].copy()

    def _bucket_end(self, position: int) -> int:
        """NPUW moves to a larger generate model only between calls, once this one is full."""
        ends = ((_FIRST_BUCKET << n) + _LENGTH_STEP - self._window for n in itertools.count())
        return next(end for end in ends if end > position)

    def _infer(self, tokens: list[int], start: int, mask: list[int]) -> Floats:
        positions = range(start, start + len(tokens))
        for name, values in (
            ("input_ids", tokens),
            ("attention_mask", mask),
            ("position_ids", positions),
        ):
            self._request.set_tensor(name, ov.Tensor(np.array([values], np.int64)))
        self._request.start_async()
        self._request.wait()
        return np.asarray(self._request.get_tensor("logits").data[0], np.float32)


def _drop_axes(model: ov.Model) -> None:
    """A model that sees takes a row of positions for each axis, which in text are equal."""
    for port in model.inputs:
        if "position_ids" in port.get_names() and len(port.get_partial_shape()) == 3:
            plain = named_input("position_ids", [-1, -1], ov.Type.i64)
            port.get_tensor().set_names(set())
            repeated = opset.tile(
                opset.unsqueeze(plain, 0), [port.get_partial_shape()[0].get_length(), 1, 1]
            )
            for reader in port.get_target_inputs():
                reader.replace_source_output(repeated.output(0))
            model.remove_parameter(port.get_node())
            model.add_parameters([plain])


def _repeats(info: ModelInfo) -> int:
    """To NPUW, a layer without RoPE is no repeat of one with it."""
    layers: int = info.folder.text_config.get("num_hidden_layers", _LEAST_REPEATS)
    mixers = info.description.parts(Attention) if info.description else []
    unrotated = sum(not each.rope for each in mixers)
    return max(unrotated, layers - unrotated)


def load_npu(route: Route, output_ids: Sequence[int] | None) -> tuple[NpuRunner, Engine]:
    folder, device, options = route.folder, route.device, route.options
    if reserved := [name for name in _RESERVED if name in options.ov_config]:
        raise UsageError(f"intel-spec sets {reserved[0]} itself. Use max_context instead.")
    profile, core = profile_of("npu"), ov.Core()
    model, vocabulary = read_decoder(core, folder, output_ids)
    _drop_axes(model)
    context = folder.static_context(options.max_context, profile.max_context)
    # Whole chunks must fill the prompt's length. With only one, NPUW would not chunk at all.
    recurs = bool(route.info.description and route.info.description.is_recurrent)
    chunk = profile.chunk if context > 2 * profile.chunk and not recurs else _LENGTH_STEP
    prompt_length = max(2, -(-context // chunk)) * chunk
    tabulate_waves(model, prompt_length + _LENGTH_STEP)
    window = 1 if route.drafts or recurs else profile.widths[-1]
    config: dict[str, Any] = {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": 0,
        "NPUW_LLM_SEQ_LEN_DIM": 2,
        "NPUW_LLM_PREFILL_HINT": "DYNAMIC",
        # The default splits attention out, and for some model sizes then gives NaN.
        "NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC",
        "NPUW_LLM_PREFILL_CHUNK_SIZE": chunk,
        _KEEPS_PREFIXES: "YES" if options.prefix_cache and not recurs else "NO",
        # As many as one context holds. The default of 128 would take 4.8 GB for Qwen3-8B.
        "NPUW_LLM_PREFIX_CACHING_MAX_NUM_BLOCKS": prompt_length // chunk,
        "NPUW_LLM_PREFIX_CACHING_BLOCK_SIZE": chunk,
        "NPUW_LLM_GENERATE_PYRAMID": "YES",
    }
    cache = None
    if _repeats(route.info) < _LEAST_REPEATS:
        config["NPUW_ONLINE_PIPELINE"] = "NONE"
    if "NPU" in options.ov_config.get("NPUW_DEVICES", "NPU"):
        cache = existing_or_writable("graphs", compiled_cache(device.name, ov.get_version()))
        config["CACHE_DIR"] = str(cache)
    else:
        # The NPU computes in f16. A CPU's default of bf16 would be much coarser.
        core.set_property(
            "CPU", {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        )

    def compile_for(window: int) -> ov.CompiledModel:
        lengths = dict(zip(_RESERVED, (prompt_length, _LENGTH_STEP, window), strict=True))
        return compile_model(core, model, device.openvino_name, config | lengths, options.ov_config)

    limits = Limits(context, vocabulary, (window,), slots=1, resumes=recurs, rolls_back=not recurs)
    if {**config, **options.ov_config}[_KEEPS_PREFIXES] not in ("NO", False):
        limits = replace(limits, own_prefixes=True)
    runner = NpuRunner(compile_for, limits, chunk, prompt_length)
    reason = f"{device.name}; {PLAIN}" if recurs else device.name
    return runner, Engine("openvino", device.label, "stock", reason, cache)

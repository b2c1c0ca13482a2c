"""SpeculativeModelForCausalLM."""

import functools
import itertools
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer
from transformers.utils import ModelOutput

from intel_spec.backends.engine import Engine
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.decoding.generation import Generation, Request
from intel_spec.decoding.stats import Stats
from intel_spec.errors import UsageError
from intel_spec.modeling.loading import Name, load_models, read_generation_config
from intel_spec.modeling.pair import Pair
from intel_spec.modeling.requests import as_id_matrix, as_token_list, eos_ids, make_request, unpad
from intel_spec.modeling.settings import LOOKAHEAD_KEYWORDS, Settings, resolve_settings
from intel_spec.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


@dataclass
class SpeculativeOutput(ModelOutput):  # type: ignore[misc]
    sequences: torch.Tensor
    stats: Stats | None = None
    finish_reasons: list[str] | None = None  # for each row, "stop" or "length"


class SpeculativeModelForCausalLM:
    """A causal language model that decodes with a draft, and gives the text it would alone."""

    def __init__(
        self, target: LoadedModel, draft: LoadedModel | None, trusted: bool = False
    ) -> None:
        """Use `from_pretrained`."""
        self._target = target
        self._draft = draft
        self._trusted = trusted
        self._pair = Pair(target, draft)
        self._lock = threading.Lock()
        self.generation_config = read_generation_config(target.folder)

    @classmethod
    def from_pretrained(
        cls,
        model_id: Name,
        *,
        draft_model: Name | None = None,
        device: str = "auto",
        draft_device: str | None = None,
        backend: str | None = None,
        kernels: str = "auto",
        weight_format: str | None = None,
        ov_config: Mapping[str, Any] | None = None,
        torch_config: Mapping[str, Any] | None = None,
        threads: int | None = None,
        numa_node: int | None = None,
        max_context: int | None = None,
        max_batch: int | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Loads a bundle, an optimum-intel export or a checkpoint, from a folder or the hub.

        A checkpoint is exported once, to `weight_format`, and then comes from the user's cache.
        `draft_model` takes the place of the bundle's own draft.
        """
        placement = Placement(
            device=str(device),
            backend=backend,
            kernels=kernels,
            ov_config=dict(ov_config or {}),
            torch_config=dict(torch_config or {}),
            threads=threads,
            numa_node=numa_node,
            max_context=max_context,
            max_batch=max_batch,
            weight_format=weight_format,
            trust_remote_code=trust_remote_code,
        )
        pair = load_models(model_id, draft_model, placement, draft_device and str(draft_device))
        model = cls(*pair, trusted=trust_remote_code)
        for role, engine in ("target", model.engine), ("draft", model.draft_engine):
            on_cpu = engine and (engine.device, engine.backend) == ("cpu", "openvino")
            if engine and on_cpu and kernels == "auto" and not engine.bit_exact:
                logger.warning("The %s runs on %s.", role, engine)
        return model

    @property
    def engine(self) -> Engine:
        """Which kernels run the target, why, and whether they are bit-exact."""
        return self._target.engine

    @property
    def draft_engine(self) -> Engine | None:
        return self._draft.engine if self._draft else None

    @property
    def model_save_dir(self) -> Path:
        """The folder of the exported target, which also holds its tokenizer."""
        return self._target.folder.path

    def warm_up(self) -> None:
        """Compiles every static shape now, so that no later call has to."""
        with self._lock:
            for runner in self._pair.runners:
                runner.warm_up()

    def generate(
        self,
        inputs: Any = None,
        generation_config: GenerationConfig | None = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        streamer: BaseStreamer | None = None,
        prediction: Any = None,
        **keywords: Any,
    ) -> torch.Tensor | SpeculativeOutput:
        """As in transformers, plus `speculate`, `seed`, `verification` and `prediction`."""
        if (inputs is None) == (input_ids is None):
            raise UsageError("generate needs one prompt. Pass input_ids, by name or by position.")
        ids = as_id_matrix("input_ids", input_ids if inputs is None else inputs)
        settings = resolve_settings(self.generation_config, generation_config, keywords)
        self._check_drafting(keywords, prediction is not None)
        expected = self._read_prediction(prediction)
        if streamer and len(ids) > 1:
            raise UsageError("A streamer takes one sequence. Pass one prompt at a time.")
        requests = [
            make_request(row, ids.shape[1], settings, self._pair.experience, expected)
            for row in unpad(ids, attention_mask)
        ]

        with self._lock:
            before = self._pair.counters()
            generations = self._decode(requests, ids, streamer)
            after = self._pair.counters()
        sequences = _append_new_tokens(ids, generations, settings)
        if not settings["return_dict_in_generate"]:
            return sequences
        stats = Stats.of_batch([each.stats for each in generations])
        stats.padded_tokens = after.padded_tokens - before.padded_tokens
        stats.compilations = after.compilations - before.compilations
        return SpeculativeOutput(
            sequences, stats, [str(each.finish_reason) for each in generations]
        )

    def _check_drafting(self, keywords: Mapping[str, Any], has_prediction: bool) -> None:
        named = [name for name in LOOKAHEAD_KEYWORDS if keywords.get(name) is not None]
        if not named or keywords.get("speculate") is False:
            return
        if not self._draft:
            raise UsageError(f"{named[0]} needs a draft. Load the model with a draft model.")
        if has_prediction or keywords.get("prompt_lookup_num_tokens"):
            other = "prediction" if has_prediction else "prompt_lookup_num_tokens"
            raise UsageError(f"{named[0]} drafts from the model alone. Drop it, or drop {other}.")

    def _read_prediction(self, prediction: Any) -> list[int]:
        if isinstance(prediction, str):
            return list(self._tokenizer.encode(prediction, add_special_tokens=False, verbose=False))
        return as_token_list("prediction", prediction, self._target.runner.limits.vocabulary)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model_save_dir, self._trusted)

    def _decode(
        self, requests: list[Request], ids: torch.Tensor, streamer: BaseStreamer | None
    ) -> list[Generation]:
        loop = self._pair.new_loop()
        try:
            generations = [loop.add(request) for request in requests]
            if streamer:
                streamer.put(ids)
            while loop.active:
                for token in itertools.chain(*loop.step().values()):
                    if streamer:
                        streamer.put(torch.tensor([token]))
        finally:
            loop.close()
            if streamer:  # also after an error, or its reader would wait for ever
                streamer.end()
        for each in generations:
            if (
                each.finish_reason == "length"
                and each.stats.new_tokens < each.request.max_new_tokens
            ):
                logger.warning(
                    "The answer stops at the context's end, %d tokens.", len(each.tokens)
                )
        return generations


def pair_of(model: SpeculativeModelForCausalLM) -> Pair:
    """For this package's own measurements."""
    return model._pair


def _append_new_tokens(
    ids: torch.Tensor, generations: list[Generation], settings: Settings
) -> torch.Tensor:
    pad = settings["pad_token_id"]
    if pad is None:
        pad = next(iter(eos_ids(settings)), 0)
    rows = [each.new_tokens for each in generations]
    width = max(map(len, rows))
    return torch.cat([ids, torch.tensor([row + [pad] * (width - len(row)) for row in rows])], dim=1)

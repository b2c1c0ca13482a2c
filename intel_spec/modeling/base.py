"""What the model classes share: loading, moving, saving, and running a call."""

import abc
import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoConfig, GenerationConfig, GenerationMixin, PretrainedConfig

from intel_spec.backends.engine import Engine
from intel_spec.backends.hardware.profiles import OPENVINO
from intel_spec.backends.placement import Placement
from intel_spec.decoding.generation import Task
from intel_spec.decoding.loop import check_task
from intel_spec.decoding.prefixes import Scope
from intel_spec.errors import UsageError
from intel_spec.modeling.assistants import assistant_settings
from intel_spec.modeling.compatibility import check_config, translate_arguments
from intel_spec.modeling.generation.call import Call
from intel_spec.modeling.generation.scoring import Callbacks, Host
from intel_spec.modeling.generation.settings import fill_config, resolve_settings
from intel_spec.modeling.inputs import Batch, as_id_matrix, as_token_list
from intel_spec.modeling.loading import Name, Selection, read_generation_config, select
from intel_spec.modeling.pair import Pair
from intel_spec.modeling.pairs import Pairs, check_drafting
from intel_spec.modeling.saving import save_bundle
from intel_spec.models.pairing import unfit_reason
from intel_spec.models.sources import Source
from intel_spec.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


class SpeculativeModel(abc.ABC):
    main_input_name = "input_ids"
    _pipeline_task: ClassVar[str]
    _model_types: ClassVar[tuple[str, ...]] = ()  # of encoder-decoders; none for a causal model

    # Of the tensors that go in and out, whatever device runs the model.
    device = torch.device("cpu")
    dtype = torch.float32
    input_modalities: ClassVar[Any] = "text"
    output_modalities: ClassVar[Any] = ("text",)

    def __init__(self, selection: Selection) -> None:
        """Use `from_pretrained`."""
        _check_class(type(self), selection.source)
        self._selection = selection
        self._prepared = selection.prepare()
        self._loaded: Pairs | None = None
        self._lock = threading.RLock()  # a callback may call the model again
        self._has_mentioned_beams = False
        self.generation_config = read_generation_config(self._prepared.target)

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
        cache_size: float | None = None,
        prefix_cache: bool = True,
        trust_remote_code: bool = False,
        compile: bool = True,
        config: PretrainedConfig | None = None,
        **others: Any,
    ) -> Self:
        """Loads a bundle, an optimum-intel export or a checkpoint, from a folder or the hub.

        A checkpoint is exported once, to `weight_format`, and then comes from the user's cache.
        `draft_model` takes the place of the bundle's own draft. `others` are the hub and
        quantization arguments of optimum-intel and transformers.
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
            cache_size=cache_size,
            prefix_cache=prefix_cache,
            weight_format=weight_format,
            trust_remote_code=bool(trust_remote_code),
        )
        placement, hub, compression = translate_arguments(placement, others)
        draft_device = draft_device and str(draft_device)
        model = cls(select(model_id, draft_model, placement, draft_device, hub, compression))
        if config is not None:
            check_config(config, model.config)
        if compile:
            model.compile()
        return model

    @functools.cached_property
    def config(self) -> PretrainedConfig:
        folder = self._prepared.target
        try:
            return AutoConfig.from_pretrained(
                folder.path, trust_remote_code=self._selection.trusted
            )
        except (ValueError, OSError):  # a ready IR needs none of its architecture's code
            return PretrainedConfig.from_dict(dict(folder.config))

    @property
    def engine(self) -> Engine:
        """Which kernels run the target, why, and whether they are bit-exact."""
        return self._pair.target.engine

    @property
    def draft_engine(self) -> Engine | None:
        return self._pair.draft.engine if self._pair.draft else None

    @property
    def model_save_dir(self) -> Path:
        """The folder of the exported target, which also holds its tokenizer."""
        return self._prepared.target.path

    def compile(self) -> None:
        """Puts the model on its device, which its first use would do too."""
        with self._lock:
            if not self._loaded:
                self._loaded = Pairs(self._selection, self._prepared)

    def warm_up(self) -> None:
        """Compiles every static shape now, so that no later call has to."""
        with self._lock:
            self._pair.warm_up()

    def to(self, device: str | torch.device) -> Self:
        """Moves the model, and the draft unless it has a device of its own."""
        if isinstance(device, torch.dtype):
            raise UsageError("A loaded model keeps its precision. Load it with a weight_format.")
        if isinstance(device, torch.device) and self._prepared.placement.backend == OPENVINO:
            if device != self.device:  # as pipelines ask whenever torch sees an accelerator
                logger.warning("OpenVINO does not use torch's %s, so the model stays.", device)
            return self
        with self._lock:
            selection = self._selection.moved(str(device))
            prepared, was_loaded = selection.prepare(), bool(self._loaded)
            if prepared != self._prepared:
                loaded = Pairs(selection, prepared) if was_loaded else None
                self._selection, self._prepared, self._loaded = selection, prepared, loaded
        return self

    def eval(self) -> Self:
        return self

    def can_generate(self) -> bool:
        return True

    def save_pretrained(self, save_directory: Name) -> None:
        """Writes a bundle, with the draft. Other files in the folder stay."""
        folders = self._selection.exported(self._prepared)
        save_bundle(Path(save_directory).expanduser(), *folders, self.generation_config)

    def compute_transition_scores(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        scores: torch.Tensor = GenerationMixin.compute_transition_scores(
            self, *arguments, **keywords
        )
        return scores

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    @abc.abstractmethod
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """The target's logits, and with `labels` their loss."""

    @property
    def _pairs(self) -> Pairs:
        self.compile()
        assert self._loaded
        return self._loaded

    @property
    def _pair(self) -> Pair:
        return self._pairs.own

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model_save_dir, self._selection.trusted)

    def _prepare_generation_config(
        self, generation_config: GenerationConfig, use_model_defaults: bool = True, **keywords: Any
    ) -> tuple[GenerationConfig, dict[str, Any]]:
        """Pipelines call this as they start."""
        from transformers.pipelines import base

        # They log an error for any class that is not on one of their lists.
        known = getattr(base, "SUPPORTED_PEFT_TASKS", {}).setdefault(self._pipeline_task, [])
        if type(self).__name__ not in known:
            known.append(type(self).__name__)
        config = fill_config(generation_config, self.generation_config)
        return config, config.update(**keywords)

    def _scope(self, use_cache: bool | None) -> Scope | None:
        return None if use_cache is not False and self._selection.asked.prefix_cache else Scope()

    @contextlib.contextmanager
    def _taking_a_turn(self, streamer: Any) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            if streamer:  # also after an error, or its reader would wait for ever
                streamer.end()

    def _new_call(self, given: GenerationConfig | None, keywords: dict[str, Any]) -> Call:
        assistant = keywords.pop("assistant_model", None)
        assistant_tokenizer = keywords.pop("assistant_tokenizer", None)
        prediction = keywords.pop("prediction", None)
        callbacks = Callbacks.take_from(keywords)
        keywords = assistant_settings(assistant) | keywords
        settings = resolve_settings(self.generation_config, given, keywords)
        if settings["stop_strings"] and callbacks.tokenizer is None:
            callbacks = replace(callbacks, tokenizer=self._tokenizer)
        if callbacks.negative_prompt_ids is not None and settings["guidance_scale"] in (None, 1):
            logger.warning("negative_prompt_ids has no effect without guidance_scale.")
        if settings["num_beams"] > 1 and not self._has_mentioned_beams:
            logger.warning("Beam search runs without speculation.")
            self._has_mentioned_beams = True
        tokenizers = callbacks.tokenizer, assistant_tokenizer
        pair = self._pairs.pick(assistant, tokenizers, settings["assistant_early_exit"])
        check_drafting(pair, keywords, prediction is not None)
        if isinstance(prediction, str):
            prediction = self._tokenizer.encode(prediction, add_special_tokens=False, verbose=False)
        expected = as_token_list("prediction", prediction, pair.target.runner.limits.vocabulary)
        return Call(pair, Host(self.config, self.forward), settings, callbacks, expected)


def pair_of(model: SpeculativeModel) -> Pair:
    """For this package's own measurements."""
    return model._pair


def requests_for(
    model: SpeculativeModel, prompt: list[int], **keywords: Any
) -> tuple[Pair, list[Task]]:
    """What `generate` would put to a loop, for this package's own drivers of one."""
    call = model._new_call(None, {"num_beams": 1, "num_return_sequences": 1} | keywords)
    batch = Batch.of(as_id_matrix("The prompt", [prompt]), None, [model._scope(None)])
    requests, _ = call.row_requests(batch.repeated(call.settings["num_return_sequences"]))
    check_task(requests[0], call.pair.target.runner.limits)
    return call.pair, requests


def _check_class(kind: type[SpeculativeModel], source: Source) -> None:
    folder = source.folder
    if folder.model_type in kind._model_types or not (
        kind._model_types or folder.is_encoder_decoder
    ):
        return
    cures = {
        "whisper": "SpeculativeModelForSpeechSeq2Seq, or `intel-spec transcribe`",
        "t5": "SpeculativeModelForSeq2SeqLM",
    }
    cure = cures.get(folder.model_type, "SpeculativeModelForCausalLM, or `intel-spec generate`")
    raise UsageError(
        unfit_reason(source) or f"{source.name} is a {folder.model_type} model. Use {cure}."
    )

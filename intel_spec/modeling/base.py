"""What the model classes share: the conventions of transformers around a Session."""

import abc
import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoConfig, GenerationConfig, GenerationMixin, PretrainedConfig

from intel_spec.decoding.scopes import Scope
from intel_spec.engines.base.engine import Engine
from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.modeling.assistants import Assistants, assistant_settings
from intel_spec.modeling.generation.call import Call
from intel_spec.modeling.generation.inputs import as_token_list
from intel_spec.modeling.generation.internals import Host, PipelineHooks
from intel_spec.modeling.generation.scoring import Callbacks
from intel_spec.modeling.generation.settings import (
    is_contrastive,
    read_generation_config,
    resolve_settings,
)
from intel_spec.modeling.saving import save_bundle
from intel_spec.routing.options import LoadOptions, Name
from intel_spec.runtime.opening.arguments import check_config
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.speculation import check_drafting
from intel_spec.runtime.session import Session
from intel_spec.text.loading import reading_tokenizer
from intel_spec.text.pretrained import load_pretrained, wrap
from intel_spec.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class SpeculativeModel(PipelineHooks, abc.ABC):
    """This base of the model classes loads, moves and saves a model as transformers does."""

    main_input_name = "input_ids"
    _session_class: ClassVar[type[Session]] = Session

    # Of the tensors that go in and out, whatever device runs the model.
    device = torch.device("cpu")
    dtype = torch.float32
    input_modalities: ClassVar[Any] = "text"
    output_modalities: ClassVar[Any] = ("text",)

    def __init__(self, session: Session) -> None:
        """Use `from_pretrained`."""
        if (info := session.models.route.info).needs_executor:
            raise UsageError(
                f"{info.folder.path} is a {info.form}, which the classes of transformers cannot "
                "decode. Use Session, or `intel-spec generate`."
            )
        self._session, self._models = session, session.models
        self._assistants = Assistants(session.models)
        self._lock = threading.RLock()  # a callback may call the model again
        self._mentioned_searches: set[str] = set()
        self.generation_config = read_generation_config(session.models.folder)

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
        tensor_parallel: int | None = None,
        cache_size: float | None = None,
        cache_format: str | None = None,
        activation_format: str | None = None,
        lossy_via_sd: bool | Sequence[float] = False,
        lossy_simsd: bool = False,
        prefix_cache: bool = True,
        prefix_dir: Name | None = None,
        prefix_dir_size: float | None = None,
        trust_remote_code: bool = False,
        compile: bool = True,
        config: PretrainedConfig | None = None,
        **others: Any,
    ) -> Self:
        """Loads a bundle, an optimum-intel export or a checkpoint. The arguments are Session's."""
        named = {name: value for name, value in locals().items() if name in LoadOptions.declared()}
        model = cls(cls._session_class(model_id, compile=False, **named, **others))
        if config is not None:
            check_config(config, model.config.to_dict())
        if compile:
            model.compile()
        return model

    @functools.cached_property
    def config(self) -> PretrainedConfig:
        folder = self._models.folder
        try:
            return AutoConfig.from_pretrained(folder.path, trust_remote_code=self._models.trusted)
        except (ValueError, OSError):  # a ready IR needs none of its architecture's code
            return PretrainedConfig.from_dict(dict(folder.config))

    @property
    def engine(self) -> Engine:
        """Which kernels run the target, why, and whether they are bit-exact."""
        return self._session.engine

    @property
    def draft_engine(self) -> Engine | None:
        return self._session.draft_engine

    @property
    def model_save_dir(self) -> Path:
        """The folder of the exported target, which also holds its tokenizer."""
        return self._models.folder.path

    def compile(self) -> None:
        """Puts the model on its device, which its first use would do too."""
        self._models.pair()

    def warm_up(self) -> None:
        """Compiles every static shape now, so that no later call has to."""
        with self._lock:
            self._session.warm_up()

    def to(self, device: str | torch.device) -> Self:
        """Moves the model, and the draft unless it has a device of its own."""
        if isinstance(device, torch.dtype):
            raise UsageError("A loaded model keeps its precision. Load it with a weight_format.")
        if isinstance(device, torch.device) and self._models.route.backend == OPENVINO:
            if device != self.device:  # as pipelines ask whenever torch sees an accelerator
                logger.warning("OpenVINO does not use torch's %s, so the model stays.", device)
            return self
        with self._lock:
            before = self._models.route
            self._models.move(str(device))
            if self._models.route is not before:
                self._assistants = Assistants(self._models)
        return self

    def eval(self) -> Self:
        return self

    def save_pretrained(self, save_directory: Name) -> None:
        """Writes a bundle, with the draft. Other files in the folder stay."""
        folders = self._models.exported()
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
    def _pair(self) -> Pair:
        return self._models.pair()

    @functools.cached_property
    def _pretrained_tokenizer(self) -> Any:
        with reading_tokenizer(self.model_save_dir):
            return load_pretrained(self.model_save_dir, self._models.trusted)

    def _scope(self, use_cache: bool | None) -> Scope | None:
        return None if use_cache is not False and self._models.options.prefix_cache else Scope()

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
        tokenizers = callbacks.tokenizer, assistant_tokenizer
        if callbacks.negative_prompt_ids is not None and settings["guidance_scale"] in (None, 1):
            logger.warning("negative_prompt_ids has no effect without guidance_scale.")
        search = "Beam" if settings["num_beams"] > 1 else "Contrastive"
        is_search = settings["num_beams"] > 1 or is_contrastive(settings)
        if is_search and search not in self._mentioned_searches:
            logger.warning("%s search runs without speculation.", search)
            self._mentioned_searches.add(search)
        pair = self._assistants.pick(assistant, tokenizers, settings)
        check_drafting(pair, keywords | {"prediction": prediction})
        if isinstance(prediction, str):
            prediction = self._models.tokenizer.encode(prediction, starts_text=False)
        expected = as_token_list("prediction", prediction, pair.limits.vocabulary)
        host = Host(self.config, self.forward, lambda: self._pretrained_tokenizer)
        tokenizer = functools.partial(self._tokenizer, callbacks.tokenizer)
        return Call(pair, host, settings, callbacks, expected, tokenizer)

    def _tokenizer(self, given: Any) -> Tokenizer:
        return self._models.tokenizer if given is None else _wrapped(given, len(given))


@functools.lru_cache(4)
def _wrapped(tokenizer: Any, size: int) -> Tokenizer:
    """The size is in the key since callers add tokens."""
    return wrap(tokenizer)

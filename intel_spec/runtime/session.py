"""Session, through which every request reaches the models."""

import functools
import gc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from intel_spec.engines.base.engine import Engine
from intel_spec.environment import return_free_memory
from intel_spec.routing.options import LoadOptions, Name
from intel_spec.runtime.answer import Answer
from intel_spec.runtime.answer_builder import AnswerBuilder
from intel_spec.runtime.opening.arguments import check_config, translate_arguments
from intel_spec.runtime.opening.finding import check_model_type, find
from intel_spec.runtime.opening.models import Models
from intel_spec.runtime.request.builder import Prompt, RequestBuilder
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.scheduler import Scheduler, Ticket
from intel_spec.runtime.stream import Deliver, Stream


class Session:
    """A language model and its draft, ready to answer. Calls from several threads join one batch.

    `model_id` names a bundle, an optimum-intel export or a checkpoint, in a folder or on the hub.
    A checkpoint is exported once, to `weight_format`, and then comes from the user's cache.
    `draft_model` takes the place of the bundle's own draft. `others` are the hub and quantization
    arguments of optimum-intel and transformers.
    """

    encoder_decoder: ClassVar[str | None] = None  # the type of one that it opens instead

    def __init__(
        self,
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
        config: Any = None,
        **others: Any,
    ) -> None:
        device, draft_device = str(device), draft_device and str(draft_device)
        options, hub, compression = translate_arguments(LoadOptions.among(locals()), others)
        sources = find(model_id, options, hub, compression)
        check_model_type(sources.target, self.encoder_decoder)
        self.scheduler = Scheduler()
        self.models = Models(sources, options, self.scheduler.pausing, loads_now=compile)
        self.requests = RequestBuilder(self.models)
        if config is not None:
            check_config(config, self.models.folder.config)
        if compile:
            self.models.pair()

    def generate(self, prompt: Prompt, **options: Any) -> Answer:
        """Answers raw text, token ids or messages. The options have the names of transformers."""
        return self.stream(prompt, **options).complete()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Takes what `generate` takes, and yields the answer as it is written."""
        return self.start(self.requests.build(prompt, options))

    @property
    def engine(self) -> Engine:
        """Says which kernels run the target, why, and whether they are bit-exact."""
        return self.models.pair().target.engine

    @property
    def draft_engine(self) -> Engine | None:
        draft = self.models.pair().draft
        return draft.engine if draft else None

    def warm_up(self) -> None:
        """Compiles every static shape now, so that no later call has to."""
        pair = self.models.pair()
        with self.scheduler.pausing():
            pair.warm_up()

    def close(self) -> None:
        """Cancels the running answers, and frees the models' memory."""
        self.scheduler.cancel_all()
        self.models.close()
        gc.collect()
        return_free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for this package's own clients, which build their requests ahead.

    def start(self, request: Request) -> Stream:
        return Stream(self.scheduler, functools.partial(self.submit, request))

    def submit(self, request: Request, deliver: Deliver) -> Ticket:
        speculation = request.speculation
        pair = self.models.pair_for(speculation.speculate, speculation.assistant_early_exit)
        builder = AnswerBuilder(request, request.task(pair), self.models.tokenizer)
        ticket = Ticket(
            builder.task(), lambda generation: deliver(builder.take(generation)), deliver
        )
        self.scheduler.submit(ticket, pair)
        return ticket

"""Serve a model over the HTTP APIs of OpenAI and Anthropic."""

import argparse
import functools
import importlib.util
import ipaddress
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from intel_spec.cli.arguments.decoding import add_speculation_arguments, generate_keywords
from intel_spec.cli.arguments.flags import add_flags
from intel_spec.cli.arguments.model import (
    add_model_arguments,
    add_speaker_pipeline,
    load_whisper,
    open_session,
)
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.serving.transport.options import KEY_VARIABLE, ServerOptions

_NEEDS = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("server")
    add_flags(group, ServerOptions, *ServerOptions.declared(), is_strict=True)
    parser.set_defaults(max_batch=None)  # if it is given, it also sizes the model's static shapes
    add = group.add_argument
    add("--served-model-name", metavar="NAME", help="default: the model's or its folder's name")
    add_speaker_pipeline(add)
    add_speculation_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if not importlib.util.find_spec(name)]:
        raise UsageError(f"Serving needs {missing[0]}. Install intel-spec's serve extra.")
    options = _options(arguments)
    from intel_spec.serving.transport.listener import reserve, serve

    with reserve(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        options = replace(options, is_on_loopback=ipaddress.ip_address(host).is_loopback)
        if not (options.api_key or options.is_on_loopback):
            say(f"Whoever reaches {host} can use the model. Set ${KEY_VARIABLE}.")
        make_app = functools.partial(_make_app, arguments, options, generate_keywords(arguments))
        if not options.ray:
            return serve(make_app(None), listener, options.drain_seconds)
    from intel_spec.serving.replicas import serve_replicas

    _load(arguments, compile=False)  # a mistake should show here
    ranks = arguments.tensor_parallel or 1
    return serve_replicas(make_app, options, (host, port), arguments.numa_node, ranks)


def _options(arguments: argparse.Namespace) -> ServerOptions:
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.strip() == key != "" and key.isascii()):
        raise UsageError("The API key is empty or not plain ASCII. Give another, or set none.")
    name = arguments.model
    names = (Path(name).resolve().name, name) if os.path.isdir(name) else (name,)  # noqa: PTH112
    return ServerOptions.among(
        vars(arguments) | {"api_key": key},
        names=(arguments.served_model_name,) if arguments.served_model_name else names,
        speaker_pipeline=arguments.speaker_pipeline,
    )


def _make_app(
    arguments: argparse.Namespace,
    options: ServerOptions,
    speculation: dict[str, Any],
    node: int | None,
) -> Any:
    from intel_spec.cli.terminal.answers import describe
    from intel_spec.engines.loaded import SharedRunner
    from intel_spec.runtime.session import Session
    from intel_spec.serving.app import create_app
    from intel_spec.serving.transport.metrics import request_log

    changes = {"numa_node": node} if node is not None and arguments.numa_node is None else {}
    model = _load(arguments, **changes)
    model.warm_up()
    if isinstance(model, Session):
        target = model.models.pair_for(speculation.get("speculate") is not False, None).target
        if isinstance(target.runner, SharedRunner):
            target.runner.on_loss(_end_with)
    say(f"Running on {describe(model.engine)}.")
    request_log.setLevel(logging.INFO)
    return create_app(model, options, speculation)


def _end_with(error: Exception) -> None:
    """Nothing could be answered any more, and whatever supervises the server can start it anew."""
    say(f"intel-spec: error: {error}")
    os._exit(1)


def _load(arguments: argparse.Namespace, **changes: Any) -> Any:
    from intel_spec.models.sources import find_source

    is_speech = find_source(arguments.model).folder.model_type == "whisper"
    if arguments.speaker_pipeline and not is_speech:
        raise UsageError("--speaker-pipeline is for a Whisper model. Drop it.")
    if arguments.prompt_cache_key and (is_speech or not arguments.prefix_cache):
        raise UsageError("--prompt-cache-key needs a language model's prefix cache. Drop it.")
    return (load_whisper if is_speech else open_session)(arguments, **changes)

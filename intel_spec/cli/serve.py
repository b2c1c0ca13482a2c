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
from intel_spec.cli.arguments.model import (
    add_model_arguments,
    add_speaker_pipeline,
    load_whisper,
    open_session,
)
from intel_spec.cli.arguments.types import within
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.serving.transport.options import Options

_KEY_VARIABLE = "INTEL_SPEC_API_KEY"
_NEEDS = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=within(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", help=f"default: ${_KEY_VARIABLE}, which other users cannot see; else none")
    add("--cors-origin", action="append", metavar="ORIGIN", help="let its pages call; repeatable")
    add(
        "--allowed-host",
        action="append",
        metavar="NAME",
        help="a name under which a server with no key answers, besides localhost; repeatable",
    )
    add(
        "--prompt-cache-key",
        metavar="NAME",
        help="for requests that have none, which then share all that is cached",
    )
    add("--served-model-name", metavar="NAME", help="default: the hub id or the folder's name")

    def add_number(flag: str, least: int, default: int | None, text: str) -> None:
        add(flag, type=within(least, 1_000_000), default=default, metavar="N", help=text)

    add_number("--max-batch", 1, None, f"answers at once (default: {Options.max_batch})")
    add_number("--max-queue", 0, Options.max_queue, "waiting requests (default: %(default)s)")
    add_number("--drain-seconds", 1, 120, "after SIGTERM (default: %(default)s)")
    add("--ray", action="store_true", help="run as a Ray Serve deployment")
    add_number("--replicas", 1, None, "default: one for each NUMA node, or each share of Gaudis")
    add_speaker_pipeline(add)
    add_speculation_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if not importlib.util.find_spec(name)]:
        raise UsageError(f"Serving needs {missing[0]}. Install intel-spec's serve extra.")
    if arguments.replicas and not arguments.ray:
        raise UsageError("--replicas needs --ray. Add that, or drop it.")
    options = _options(arguments)
    from intel_spec.serving.transport.listener import reserve, serve

    with reserve(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        options = replace(options, is_on_loopback=ipaddress.ip_address(host).is_loopback)
        if not (options.api_key or options.is_on_loopback):
            say(f"Whoever reaches {host} can use the model. Set ${_KEY_VARIABLE}.")
        make_app = functools.partial(_make_app, arguments, options, generate_keywords(arguments))
        if not arguments.ray:
            return serve(make_app(None), listener, arguments.drain_seconds)
    from intel_spec.serving.replicas import serve_replicas

    _load(arguments, compile=False)  # a mistake should show here
    return serve_replicas(
        make_app,
        options,
        (host, port),
        arguments.replicas,
        arguments.drain_seconds,
        arguments.numa_node,
        arguments.tensor_parallel or 1,
    )


def _options(arguments: argparse.Namespace) -> Options:
    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.strip() == key != "" and key.isascii()):
        raise UsageError("The API key is empty or not plain ASCII. Give another, or set none.")
    name = arguments.model
    names = (Path(name).resolve().name, name) if os.path.isdir(name) else (name,)  # noqa: PTH112
    return Options(
        (arguments.served_model_name,) if arguments.served_model_name else names,
        key,
        tuple(arguments.cors_origin or ()),
        arguments.max_batch or Options.max_batch,
        arguments.max_queue,
        arguments.speaker_pipeline,
        arguments.prompt_cache_key,
        allowed_hosts=(arguments.host, *(arguments.allowed_host or ())),
    )


def _make_app(
    arguments: argparse.Namespace, options: Options, speculation: dict[str, Any], node: int | None
) -> Any:
    from intel_spec.cli.terminal.answers import describe
    from intel_spec.engines.loaded import SharedRunner
    from intel_spec.runtime.session import Session
    from intel_spec.serving.app import create_app
    from intel_spec.serving.transport.metrics import request_log

    changes = {"numa_node": node} if node is not None and arguments.numa_node is None else {}
    model = _load(arguments, max_batch=arguments.max_batch, **changes)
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

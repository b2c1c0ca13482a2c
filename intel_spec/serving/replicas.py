"""The same application as a Ray Serve deployment. Ray places the replicas and routes to them."""

import math
import os
import secrets
import signal
import threading
from collections.abc import Callable

from fastapi import FastAPI

from intel_spec.errors import UsageError, summarize
from intel_spec.hardware.cpu import bind_to_nodes, usable_nodes
from intel_spec.serving.transport.listener import announce
from intel_spec.serving.transport.options import ServerOptions

MakeApp = Callable[[int | None], FastAPI]  # for a NUMA node, or for the whole machine


def serve_replicas(
    make_app: MakeApp,
    options: ServerOptions,
    address: tuple[str, int],
    numa_node: int | None = None,  # the one that the user named for every replica
    ranks: int = 1,  # the processes of each replica, which on Gaudi each take a card
) -> None:
    """On the cluster that RAY_ADDRESS names, or else on this machine alone."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    is_local = "RAY_ADDRESS" not in os.environ
    if is_local and "RAY_AUTH_MODE" not in os.environ:  # or whoever reaches its ports can run code
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    try:
        import ray
        from ray import serve
    except ImportError:
        raise UsageError("--ray needs intel-spec's ray extra. Install it.") from None

    if is_local:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
    else:
        ray.init()
    resources, machines = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
    if cards := int(resources.get("HPU", 0)):
        count, needs = (
            options.replicas or max(1, cards // ranks),
            {"num_cpus": 1, "resources": {"HPU": ranks}},
        )
    else:
        count = options.replicas or max(1, len(usable_nodes())) * machines
        needs = {"num_cpus": int(resources["CPU"]) // count}
    if count * ranks > (cards or resources["CPU"]):
        cure = "Lower --replicas or --tensor-parallel" if ranks > 1 else "Lower --replicas"
        raise UsageError(f"There are too few cards or CPUs for {count} replicas. {cure}.")

    def build() -> FastAPI:
        if cards or numa_node is not None:
            return make_app(None)
        rank = serve.get_replica_context().rank.local_rank
        return make_app(take_nodes(rank, math.ceil(count / machines)))

    most = options.max_batch + options.max_queue
    deployment = serve.deployment(
        serve.ingress(build)(type("Replica", (), {})),
        num_replicas=count,
        ray_actor_options=needs,
        max_ongoing_requests=2 * most,  # so that the application's own 429 comes first
        graceful_shutdown_timeout_s=options.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    stop = threading.Event()
    try:
        serve.start(http_options={"host": address[0], "port": address[1]})
        serve.run(deployment.bind(), name="intel-spec")
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stop.set())
        announce(*address)
        stop.wait()
    except RuntimeError as error:
        raise UsageError(
            f"Ray cannot start the replicas ({summarize(error)}). See its log."
        ) from error
    finally:
        serve.delete("intel-spec")
        if is_local:
            serve.shutdown()
        ray.shutdown()


def take_nodes(rank: int, replicas: int) -> int | None:
    """Shares a machine's NUMA nodes among its replicas, and returns this one's if it has just one.

    A replica with several nodes, such as a socket under sub-NUMA clustering, is bound to them here.
    """
    nodes, rank = usable_nodes(), rank % replicas
    if len(nodes) < 2:
        return None
    share = nodes[rank * len(nodes) // replicas : (rank + 1) * len(nodes) // replicas]
    if len(share) < 2:
        return nodes[rank * len(nodes) // replicas]
    bind_to_nodes(share)
    return None

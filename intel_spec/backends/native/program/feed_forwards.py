"""Writes dense feed-forwards, and mixtures of experts."""

from intel_spec.backends.native.program.writer import Writer
from intel_spec.kernels.executor import Kind
from intel_spec.models.description import Activation, Experts, FeedForward, Limited, Linear, Norm


def activations(write: Writer, layer: FeedForward, source: int) -> int:
    """Writes all but the down matrix."""
    gates = write.product(layer.gate or layer.up, source, "gates")
    ups = write.product(layer.up, source, "ups") if layer.gate else gates
    return activate(write, layer.activation, gates, ups)


def activate(write: Writer, activation: Activation, gates: int, ups: int) -> int:
    """The two are one buffer in a feed-forward that has no gate."""
    if isinstance(activation, Limited):
        return write.emit(
            Kind.LIMITED_GATE, ups, input=gates, factor=activation.slope, cap=activation.limit
        )
    if activation == "silu":
        return write.emit(Kind.SIGMOID_GATE if ups == gates else Kind.GATE, ups, input=gates)
    write.emit(Kind.GELU, gates)
    return gates if ups == gates else write.emit(Kind.MULTIPLY, ups, input=gates)


def mixture(write: Writer, layer: Experts, hidden: int, normed: int) -> int:
    def own_input(norm: Norm | None) -> int:
        return write.norm(norm, hidden, "normed again") if norm else normed

    scores = write.product(layer.router, own_input(layer.before_router), "scores")
    write.scale(scores, layer.router_scale)
    routes = write.beside(scores, "routes", 2 * layer.chosen)
    shares = {"normalizes": layer.normalizes, "weights": write.vector(layer.scales)}
    write.emit(Kind.ROUTE, routes, input=scores, size=layer.chosen, **shares)

    def product(stack: Linear, source: int, name: str) -> int:
        output = write.beside(source, name, layer.chosen * stack.rows)
        shape = {"size": stack.inputs, "count": stack.stack[0]}
        return write.emit(
            Kind.EXPERTS, output, input=source, third=routes, **shape, **write.weights(stack)
        )

    each, source = layer.each, own_input(layer.before)
    assert each.gate
    gates, ups = product(each.gate, source, "gates"), product(each.up, source, "ups")
    results = product(each.down, activate(write, each.activation, gates, ups), "results")
    total = write.emit(Kind.COMBINE, write.beside(hidden, "total"), input=results, third=routes)
    write.norm(layer.after, total)
    if not layer.shared:
        return total
    shared = write.product(layer.shared.down, activations(write, layer.shared, normed), "shared")
    if layer.shared_gate:
        gate = write.product(layer.shared_gate, normed, "shared gate")
        write.emit(Kind.SIGMOID_GATE, shared, input=gate)
    return write.emit(Kind.ADD, total, input=write.norm(layer.after_shared, shared), factor=1)

"""Writes a whole model: its embeddings, its blocks and its head."""

from collections.abc import Sequence
from dataclasses import dataclass

from intel_spec.backends.native.coarse import REFINED
from intel_spec.backends.native.layout import Layout
from intel_spec.backends.native.packing import Packed
from intel_spec.backends.native.program.feed_forwards import activate, activations, mixture
from intel_spec.backends.native.program.mixers import Mixers
from intel_spec.backends.native.program.writer import Writer
from intel_spec.kernels.executor import Kind, Program
from intel_spec.models.description import (
    Block,
    Description,
    Experts,
    LayerInput,
    LayerInputs,
    Linear,
    Norm,
)


@dataclass(frozen=True)
class NativeModel:
    description: Description
    packed: Packed
    instruction_set: str
    threads: int
    has_byte_inputs: bool = False  # whether 8-bit weights meet 8-bit activations, and not 16-bit


def build_program(model: NativeModel, taps: Sequence[int] = ()) -> tuple[Program, list[int]]:
    """Also returns the buffers of the logits, and of the hidden state after each tapped block."""
    description, writer = (
        model.packed.fit(model.description),
        Writer(model.packed, model.has_byte_inputs),
    )
    layout = Layout(description)
    results = _Model(description, writer, Mixers(writer, layout)).write(taps)
    parts = writer.operations, writer.buffers, layout.shapes, model.packed.blob
    return Program(model.instruction_set, *parts), results


class _Model:
    def __init__(self, description: Description, writer: Writer, mixers: Mixers) -> None:
        self._description, self._write, self._mixers = description, writer, mixers

    def write(self, taps: Sequence[int]) -> list[int]:
        model, write, tapped = self._description, self._write, {}
        hidden = write.scale(self._embed(model.embedding, "hidden"), model.embedding_scale)
        write.emit(Kind.INSERT, hidden)
        inputs = model.layer_inputs and self._layer_inputs(model.layer_inputs, hidden)
        for number, block in enumerate(model.blocks):
            is_last = number == len(model.blocks) - 1
            hidden = self._block(number, block, hidden, is_last and number not in taps)
            if block.layer_input and inputs:
                self._add_layer_input(number, block.layer_input, inputs, hidden)
            if block.scale:
                write.scale(hidden, write.packed.number(block.scale))
            if number in taps:
                tapped[number] = write.copy(hidden, f"tap {number}")
        logits = self._head(model.head, write.norm(model.final_norm, write.pick(hidden, "hidden")))
        write.scale(logits, model.logit_scale)
        if model.logit_cap:
            write.emit(Kind.CAP, logits, cap=model.logit_cap)
        return [logits, *(tapped[number] for number in taps)]

    def _embed(self, table: Linear, name: str) -> int:
        output = self._write.buffer(name, table.inputs)
        return self._write.emit(Kind.EMBED, output, **self._write.packed.matrix(table))

    def _head(self, head: Linear, source: int) -> int:
        write = self._write
        if not (coarse := write.packed.coarse_head):
            return write.product(head, source, "logits")
        exact, logits = write.weights(head), write.beside(source, "logits", coarse["rows"])
        write.emit(Kind.PRODUCT, logits, input=source, **exact | coarse)
        return write.emit(Kind.REFINE, logits, input=source, size=REFINED, **exact)

    def _block(self, number: int, block: Block, hidden: int, picks: bool) -> int:
        """With `picks`, the tokens that get no logits end once the mixer has remembered them."""
        write, layer = self._write, block.feed_forward
        mixed = self._mixers.mix(
            number, block.mixer, write.norm(block.before_mixer, hidden, "normed")
        )
        if picks:
            mixed, hidden = write.pick(mixed, "mixed"), write.pick(hidden, "hidden")
        self._add_product(block.mixer.output, mixed, block.after_mixer, hidden)
        normed, after = (
            write.norm(block.before_feed_forward, hidden, "normed"),
            block.after_feed_forward,
        )
        if isinstance(layer, Experts):
            self._add(mixture(write, layer, hidden, normed), after, hidden)
        else:
            self._add_product(layer.down, activations(write, layer, normed), after, hidden)
        return hidden

    def _layer_inputs(self, inputs: LayerInputs, hidden: int) -> int:
        write = self._write
        projected = write.product(inputs.projection, hidden, "layer inputs")
        write.norm(inputs.norm, write.scale(projected, inputs.projection.inputs**-0.5))
        found = self._embed(inputs.embedding, "layer embeddings")
        write.emit(Kind.ADD, projected, input=found, factor=inputs.norm.size**0.5)
        return write.scale(projected, 0.5**0.5)

    def _add_layer_input(self, number: int, layer: LayerInput, inputs: int, hidden: int) -> None:
        write, size = self._write, layer.gate.rows
        own = write.emit(Kind.SLICE, write.buffer("ups", size), input=inputs, size=number * size)
        if write.buffers[hidden].is_picked:
            own = write.pick(own, "ups")
        inner = activate(write, layer.activation, write.product(layer.gate, hidden, "gates"), own)
        self._add_product(layer.output, inner, layer.norm, hidden)

    def _add_product(self, linear: Linear, source: int, norm: Norm | None, hidden: int) -> None:
        write = self._write
        if norm or self._description.residual_scale != 1:
            self._add(write.product(linear, source, "normed"), norm, hidden)
        else:  # a product can add to what is there as it goes
            write.multiply(linear, source, hidden, added=hidden)

    def _add(self, change: int, norm: Norm | None, hidden: int) -> None:
        scale = self._description.residual_scale
        self._write.emit(Kind.ADD, hidden, input=self._write.norm(norm, change), factor=scale)

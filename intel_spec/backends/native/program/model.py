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
    Tap,
)


@dataclass(frozen=True)
class NativeModel:
    description: Description
    packed: Packed
    instruction_set: str
    threads: int
    has_byte_inputs: bool = False  # whether 8-bit weights meet 8-bit activations, and not 16-bit
    skipped: frozenset[int] = frozenset()  # blocks that do not run, but keep their cache
    is_long: bool = False  # whether it takes the long frequencies of LongRoPE


def build_program(model: NativeModel, taps: Sequence[Tap] = ()) -> tuple[Program, list[int]]:
    """Also returns the buffers of the logits, and of each tap."""
    description = model.packed.fit(model.description)
    writer = ModelWriter(model, description, Layout(description))
    results = writer.write(taps)
    return writer.program(), results


class ModelWriter:
    def __init__(self, model: NativeModel, description: Description, layout: Layout) -> None:
        self._model, self._description, self._layout = model, description, layout
        self._write = Writer(model.packed, model.has_byte_inputs)
        self._mixers = Mixers(self._write, layout, model.is_long)

    def program(self) -> Program:
        write, packed = self._write, self._model.packed
        parts = write.operations, write.buffers, self._layout.shapes, packed.blob
        return Program(
            self._model.instruction_set, *parts, packed.lender.blob if packed.lender else None
        )

    def write(self, taps: Sequence[Tap]) -> list[int]:
        model, write, tapped = self._description, self._write, {}
        hidden = write.scale(self._embed(model.embedding, "hidden"), model.embedding_scale)
        write.emit(Kind.INSERT, hidden)
        inputs = self._layer_inputs(model.layer_inputs, hidden) if model.layer_inputs else None
        kept = [each for each in enumerate(model.blocks) if each[0] not in self._model.skipped]
        for number, block in kept:
            own = [tap for tap in taps if tap.block == number]
            picks = number == kept[-1][0] and not own
            hidden = self._block(number, block, hidden, picks, inputs)
            for tap in own:
                source = self._mixers.latest.get(tap.part, hidden)
                tapped[tap] = write.copy(source, str(tap))
                write.norm(model.final_norm if tap.part == "normed" else None, tapped[tap])
        logits = self._logits(write.norm(model.final_norm, write.pick(hidden, "hidden")))
        return [logits, *(tapped[tap] for tap in taps)]

    def _logits(self, normed: int) -> int:
        model = self._description
        logits = self._write.scale(self._head(model.head, normed), model.logit_scale)
        return (
            self._write.emit(Kind.CAP, logits, cap=model.logit_cap) if model.logit_cap else logits
        )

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

    def _block(
        self,
        number: int,
        block: Block,
        hidden: int,
        picks: bool,
        inputs: int | None = None,
        source: int | None = None,
    ) -> int:
        """With `picks`, the tokens that get no logits end once the mixer has remembered them.

        `inputs` are the layers' own embeddings, and `source` takes the place of the mixer's input.
        """
        write, layer = self._write, block.feed_forward
        if source is None:
            source = write.norm(block.before_mixer, hidden, "normed")
        mixed = self._mixers.mix(number, block.mixer, source)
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
        if block.layer_input and inputs:
            self._add_layer_input(number, block.layer_input, inputs, hidden)
        return write.scale(hidden, write.packed.number(block.scale)) if block.scale else hidden

    def _layer_inputs(self, inputs: LayerInputs, hidden: int) -> int:
        write = self._write
        projected = write.product(inputs.projection, hidden, "layer inputs")
        write.norm(inputs.norm, write.scale(projected, inputs.projection.inputs**-0.5))
        found = self._embed(inputs.embedding, "layer embeddings")
        write.emit(Kind.ADD, projected, input=found, factor=inputs.norm.size**0.5)
        return write.scale(projected, 0.5**0.5)

    def _add_layer_input(self, number: int, layer: LayerInput, inputs: int, hidden: int) -> None:
        write, size = self._write, layer.gate.rows
        own = write.slice(inputs, number * size, size, "ups")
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

"""Writes each stage of a drafting head as a program. All of them share one cache."""

import functools

from intel_spec.backends.native.layout import Layout
from intel_spec.backends.native.program.model import ModelWriter, NativeModel
from intel_spec.decoding.head_runner import Stage
from intel_spec.kernels.executor import Kind, Program
from intel_spec.models.heads.description import Digest, Follower, Head, Joint


def build_stage(model: NativeModel, head: Head, stage: Stage) -> tuple[Program, list[int]]:
    """Also returns the buffers of its logits and states, if it has those."""
    writer = _HeadWriter(model, head, Layout(head, forgets=False))
    if stage == "read":
        results = writer.read(head)
    elif stage == "follow" and head.follower:
        results = writer.follow(head, head.follower)
    else:
        results = writer.step(head, writer.given(head.carried_width) if head.joint else None)
    return writer.program(), results


class _HeadWriter(ModelWriter):
    def given(self, width: int) -> int:
        """Gives the states that come with the tokens."""
        return self._write.emit(Kind.INSERT, self._write.buffer("states", width))

    def read(self, head: Head) -> list[int]:
        write, states = self._write, self.given(head.state_width)
        if head.digest:
            states = self._digest(head.digest, states)
        if head.manner == "chain":
            return self.step(head, states)
        start = head.carried_width  # an assistant's taps go on with keys and values
        for number, mixer in head.attentions.items():
            if head.manner == "block":
                self._mixers.remember(number, *self._mixers.keys_and_values(number, mixer, states))
            elif mixer.source is None:
                width = mixer.key.outputs
                keys = write.slice(states, start, width, "keys")
                self._mixers.remember(
                    number, keys, write.slice(states, start + width, width, "values")
                )
                start += 2 * width
        return []

    def step(self, head: Head, states: int | None) -> list[int]:
        write, source = self._write, None
        hidden = write.scale(self._embed(head.embedding, "embeddings"), head.embedding_scale)
        if head.joint and states is not None:
            hidden, source = self._join(head.joint, hidden, states)
        for number, block in enumerate(head.blocks):
            is_last = number == len(head.blocks) - 1
            hidden, source = self._block(number, block, hidden, is_last, source=source), None
        normed = write.norm(head.final_norm, hidden, "final")
        carried = normed if head.feeds_normed else hidden
        if head.feedback:
            carried = write.product(head.feedback, carried, "carried")
        return [self._logits(normed), carried]

    def follow(self, head: Head, follower: Follower) -> list[int]:
        write, before = self._write, self._embed(follower.embedding, "before")
        bias = write.product(follower.bias, before, "logits")
        if not (confidence := follower.confidence):
            return [bias]
        features = self.given(head.width)
        if confidence.inputs > head.width:
            features = write.join(features, before, "pair")
        return [bias, write.product(confidence, features, "confidence")]

    def _digest(self, digest: Digest, states: int) -> int:
        write = self._write
        parts = [
            write.norm(norm, write.slice(states, n * norm.size, norm.size, norm.name))
            for n, norm in enumerate(digest.before)
        ]
        source = functools.reduce(functools.partial(write.join, name="parts"), parts or [states])
        return write.norm(digest.after, write.product(digest.projection, source, "digest"))

    def _join(self, joint: Joint, embeddings: int, states: int) -> tuple[int, int | None]:
        """Gives the hidden state, and the first mixer's input if that is not made from it."""
        write = self._write
        normed = write.norm(joint.state_norm, states, "normed states")
        pair = write.join(write.norm(joint.embedding_norm, embeddings), normed, "pair")
        if joint.projection:
            return write.product(joint.projection, pair, "hidden"), None
        return normed if joint.keeps_normed else states, pair

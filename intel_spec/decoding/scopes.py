"""Says which sequences may use what another has computed."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.runner import EncoderInput


@dataclass(frozen=True)
class Client:
    """The sender of a request to a server, who must not learn what others have sent.

    Reuse shows in counts and in time. If it could end at any token, a stranger could guess a prompt
    one token after the other. So strangers share a text only up to the end of a whole part of it.
    """

    salt: str | None = None  # clients with different ones share nothing
    key: str | None = None
    separators: Container[int] = field(default=(), compare=False)  # tokens that end a part

    @property
    def is_named(self) -> bool:
        """Whether it has said who it is. Requests under one name are no strangers."""
        return bool(self.salt or self.key)

    def part_ends(self, tokens: Sequence[int]) -> set[int]:
        """Gives the lengths at which a part of this text is whole, and its own is one of them."""
        return {len(tokens), *(n for n, token in enumerate(tokens, 1) if token in self.separators)}


@dataclass(eq=False)
class Scope:
    """Sequences that share all that they compute, for as long as one of them runs.

    Those with no scope share with each other. They and a client's leave their work for later calls.
    """

    encoder_input: EncoderInput | None = None
    client: Client | None = None


def salt_of(scope: Scope | None) -> str | None:
    return scope.client.salt if scope and scope.client else None


def is_kept(scope: Scope | None) -> bool:
    return scope is None or scope.client is not None


def share_all(first: Scope | None, second: Scope | None) -> bool:
    if first and second and first.client and first.client.is_named:
        return first.client == second.client
    return first is second


def share_whole_parts(first: Scope | None, second: Scope | None) -> bool:
    one, other = (each.client if each else None for each in (first, second))
    return bool(one and other and one.salt == other.salt)

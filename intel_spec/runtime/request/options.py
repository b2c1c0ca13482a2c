"""How a group of options declares its defaults and what each value must be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from intel_spec.options import ValueRule, as_builtin, list_of, one_of, one_or_many, real, whole

Options = Mapping[str, Any]  # by the names of `generate`'s keywords; None means not given

SWITCH = one_of(True, False)
NUMBER = real("a number")
TOKEN_ID = whole("a token id")
TOKEN_IDS = one_or_many("a token id or a list of them", TOKEN_ID.allows)
TOKEN_LIST = list_of("a list of token ids", TOKEN_ID.allows)


def option(default: Any, kind: ValueRule) -> Any:
    return field(default=default, metadata={"kind": kind})


@dataclass(frozen=True)
class Group:
    """No group can hold a value that its option does not take."""

    def __post_init__(self) -> None:
        for name, kind in self.kinds().items():
            kind.check(name, getattr(self, name))

    @classmethod
    def kinds(cls) -> dict[str, ValueRule]:
        return {each.name: each.metadata["kind"] for each in fields(cls)}

    @classmethod
    def among(cls, options: Options) -> Self:
        """Takes its own options, and leaves the others."""
        given = (name for name in cls.kinds() if options.get(name) is not None)
        return cls(**{name: as_builtin(options[name]) for name in given})

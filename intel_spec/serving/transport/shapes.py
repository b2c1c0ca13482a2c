"""What all objects in a request have in common. Clients add fields faster than we learn them."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Discriminator, model_validator
from pydantic_core import PydanticCustomError

from intel_spec.serving.transport.notices import mention


class Shape(BaseModel):
    """An object of a request, which may have unknown fields and reads null as not given."""

    model_config = ConfigDict(extra="allow")

    # Fields without which the answer would not be what was asked for, each with its cure.
    refused: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, cure in cls.refused.items():
            if body.get(name):
                raise refusal(name, cure)
        return {name: value for name, value in body.items() if value is not None}


class Foreign(Shape):
    """A tool that only the API's own hosts can run, or its trace. The prompt leaves it out."""

    model_config = ConfigDict(extra="ignore")

    type: str


def refusal(what: str, cure: str) -> PydanticCustomError:
    return PydanticCustomError(
        "refused", "{what} is not supported. {cure}", {"what": what, "cure": cure}
    )


def by_type(*known: str, usual: str = "") -> Discriminator:
    """Chooses a union's member by its type, or else the one that is tagged as foreign."""

    def tag(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return str(kind or usual) if (kind or usual) in known else "foreign"

    return Discriminator(tag)


def set_aside_unknown(body: Shape) -> None:
    """Takes out the fields that we do not know, so that none reaches a template, and says so."""
    fields, types = [], []
    for path, shape in _shapes(body, ""):
        if isinstance(shape, Foreign):
            types.append(shape.type)
        elif extras := shape.model_extra:
            fields += [path + name for name in extras]
            extras.clear()
    mention("These fields of requests are ignored", fields)
    mention("This server cannot run these, so prompts leave them out", types)


def _shapes(shape: Shape, path: str) -> Iterator[tuple[str, Shape]]:
    yield path, shape
    for name, value in vars(shape).items():
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, Shape):
                break  # no list is mixed, and one of tokens can be long
            yield from _shapes(each, f"{path}{name}.")

"""Gives the values of a forward pass their buffers, each of which is free after its last reader."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from intel_spec.kernels.executor import NONE, Buffer, Operation, load_executor

_UNUSED = dict.fromkeys(("input", "other", "third", "weights", "bias"), NONE)


@dataclass(eq=False)
class Value:
    """The result of one operation, with a row for each token or for each picked one."""

    width: int
    is_picked: bool = False


@dataclass
class Step:
    """An operation whose operands are values, and not yet buffers."""

    kind: str  # the name of an OpCode of csrc/executor/program.hpp, without its k
    output: Value
    operands: dict[str, Value] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    updates: Value | None = None  # what the output must hold before, as the kernel works in place
    replaces: Value | None = None  # an operand that the kernel may overwrite as it goes


def allocate(
    steps: Sequence[Step], results: Sequence[Value]
) -> tuple[list[Operation], list[Buffer], list[int]]:
    """Gives the operations, the buffers, and the buffer of each result."""
    ends = {value: at for at, step in enumerate(steps) for value in (step.output, *_reads(step))}
    ends |= dict.fromkeys(results, len(steps))
    make = load_executor().operation
    operations: list[Operation] = []
    buffers: list[Buffer] = []
    places: dict[Value, int] = {}
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        output, old = step.output, step.updates or step.replaces
        if old and ends[old] == at:
            places[output] = places[old]
        elif spare := free[output.width, output.is_picked]:
            places[output] = spare.pop()
        else:
            places[output] = len(buffers)
            buffers.append(Buffer(output.width, output.is_picked))
        if step.updates and places[step.updates] != places[output]:
            copy = {"input": places[step.updates], "factor": 1}
            operations.append(make("Scale", places[output], **_UNUSED | copy))
        operands = {name: places[value] for name, value in step.operands.items()}
        operations.append(make(step.kind, places[output], **_UNUSED | operands | step.fields))
        for value in dict.fromkeys((*_reads(step), output)):
            if ends[value] == at and (value is output or places[value] != places[output]):
                free[value.width, value.is_picked].append(places[value])
    return operations, buffers, [places[each] for each in results]


def fold_sums(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """A product can add to what is there as it goes, if nothing else reads it."""
    readers = Counter(value for step in steps for value in _reads(step)) + Counter(results)
    folded: list[Step] = []
    for step in steps:
        last = folded[-1] if folded else step
        is_plain_sum = step.kind == "Add" and step.fields["factor"] == 1
        is_of_product = last.kind == "Product" and last.output is step.operands.get("input")
        is_free = readers[last.output] == 1 and "other" not in last.operands
        if is_plain_sum and is_of_product and is_free and step.updates:
            operands = last.operands | {"other": step.updates}
            replaces = None if step.updates is operands["input"] else step.updates
            folded[-1] = Step("Product", step.output, operands, last.fields, None, replaces)
        else:
            folded.append(step)
    return folded


def _reads(step: Step) -> list[Value]:
    return [*step.operands.values(), *filter(None, [step.updates])]

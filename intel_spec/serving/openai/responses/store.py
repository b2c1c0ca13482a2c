"""The latest responses, each with the conversation that led to it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from intel_spec.serving.openai.protocol import Json
from intel_spec.serving.openai.responses.protocol import Item, ItemReference
from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.options import MAX_STORED_BYTES, MAX_STORED_RESPONSES

_ITEMS = TypeAdapter(list[Item])


@dataclass(frozen=True)
class _Entry:
    inputs: bytes
    response: bytes
    item_ids: tuple[str, ...]  # of its output

    @property
    def size(self) -> int:
        return len(self.inputs) + len(self.response)


class ResponseStore:
    """It holds JSON, whose size is known. The longest unused response goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, inputs: Sequence[Item], response: Json) -> None:
        item_ids = tuple(each["id"] for each in response["output"])
        entry = _Entry(_ITEMS.dump_json(list(inputs)), json.dumps(response).encode(), item_ids)
        with self._lock:
            self._entries[response["id"]] = entry
            size = sum(each.size for each in self._entries.values())
            while size > MAX_STORED_BYTES or len(self._entries) > MAX_STORED_RESPONSES:
                size -= self._entries.popitem(last=False)[1].size

    def response(self, name: str) -> Json:
        return dict(json.loads(self._find(name).response))

    def conversation(self, name: str) -> list[Item]:
        """A call that was cut off has no result to come, and is left out."""
        entry = self._find(name)
        outputs = [
            each
            for each in json.loads(entry.response)["output"]
            if "call_id" not in each or each["status"] == "completed"
        ]
        return [*_ITEMS.validate_json(entry.inputs), *_ITEMS.validate_python(outputs)]

    def resolved(self, items: Sequence[Item]) -> list[Item]:
        """Puts the stored item in the place of each reference."""
        wanted = {each.id for each in items if isinstance(each, ItemReference)}
        with self._lock:
            names = [name for name, each in self._entries.items() if wanted & {*each.item_ids}]
        found = {each["id"]: each for name in names for each in self.response(name)["output"]}
        if missing := wanted - found.keys():
            message = f"The item {min(missing)[:80]!r} is not stored. Send it whole."
            raise ApiError(404, message, "input")
        return _ITEMS.validate_python(
            [found[each.id] if isinstance(each, ItemReference) else each for each in items]
        )

    def remove(self, name: str) -> None:
        self._find(name)
        with self._lock:
            self._entries.pop(name, None)

    def _find(self, name: str) -> _Entry:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
                return self._entries[name]
        raise ApiError(
            404,
            f"The response {name[:80]!r} is not stored, or no longer. "
            "Send the whole conversation as input.",
            "previous_response_id",
            "previous_response_not_found",
        )

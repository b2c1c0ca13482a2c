"""The latest responses, each with the conversation that led to it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence

from pydantic import TypeAdapter

from intel_spec.serving.openai.protocol import Json
from intel_spec.serving.openai.responses.protocol import Item
from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.options import MAX_STORED_BYTES, MAX_STORED_RESPONSES

_ITEMS = TypeAdapter(list[Item])


class ResponseStore:
    """It holds JSON, whose size is known. The longest unused response goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, inputs: Sequence[Item], response: Json) -> None:
        entry = _ITEMS.dump_json(list(inputs)), json.dumps(response).encode()
        with self._lock:
            self._entries[response["id"]] = entry
            size = sum(len(part) for each in self._entries.values() for part in each)
            while size > MAX_STORED_BYTES or len(self._entries) > MAX_STORED_RESPONSES:
                size -= sum(map(len, self._entries.popitem(last=False)[1]))

    def response(self, name: str) -> Json:
        return dict(json.loads(self._find(name)[1]))

    def conversation(self, name: str) -> list[Item]:
        """A call that was cut off has no result to come, and is left out."""
        inputs, response = self._find(name)
        outputs = [
            each
            for each in json.loads(response)["output"]
            if each["type"] != "function_call" or each["status"] == "completed"
        ]
        return [*_ITEMS.validate_json(inputs), *_ITEMS.validate_python(outputs)]

    def remove(self, name: str) -> None:
        self._find(name)
        with self._lock:
            self._entries.pop(name, None)

    def _find(self, name: str) -> tuple[bytes, bytes]:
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

"""Shortens a conversation that is too long, for a request whose truncation is auto."""

import bisect
import itertools

from intel_spec.errors import ContextError
from intel_spec.serving.answers.delivery import Choice
from intel_spec.serving.openai.planner import Planner
from intel_spec.serving.openai.protocol import ChatRequest


def plan_truncated(planner: Planner, chat: ChatRequest) -> list[Choice]:
    """Drops the fewest of the oldest turns that leave the answer up to a quarter of the context.

    Instructions, the user's last message and the last turn stay. Results go with their calls.
    """
    try:
        return planner.chat(chat)
    except ContextError:
        pass
    roles, context = [each.role for each in chat.messages], planner.limits.context
    turns = list(itertools.accumulate(int(role != "tool") for role in roles))
    asked = [turn for turn, role in zip(turns, roles, strict=True) if role == "user"]
    kept = {turns[-1], *asked[-1:]}
    most = context - min(chat.most_tokens or context, context // 4)

    def after(dropped: int) -> ChatRequest:
        messages = [
            message
            for turn, message in zip(turns, chat.messages, strict=True)
            if turn > dropped or turn in kept or message.role in ("system", "developer")
        ]
        return chat.model_copy(update={"messages": messages})

    def fits(dropped: int) -> bool:
        try:
            return len(planner.prompt_of(after(dropped))) <= most
        except ContextError:
            return False

    return planner.chat(after(bisect.bisect_left(range(turns[-1]), True, key=fits)))

"""Stop strings as transformers means them: they may begin in the prompt, and stay in the answer."""

import codecs
from collections.abc import Sequence

from intel_spec.decoding.generation import FinishReason, StopRule
from intel_spec.text.reply import Stops
from intel_spec.text.tokenizer import Tokenizer


def stop_at(
    strings: list[str], prompt: Sequence[int], tokenizer: Tokenizer, otherwise: StopRule | None
) -> StopRule:
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    ending = prompt[-max(len(each.encode()) for each in strings) :]
    stops = Stops(strings, before=decode(b"".join(map(tokenizer.piece, ending))))

    def check(tokens: Sequence[int]) -> FinishReason | None:
        stops.add(decode(tokenizer.piece(tokens[-1])))
        return "stop" if stops.is_reached else otherwise(tokens) if otherwise else None

    return check

"""The draft that a model gets when none is named. It may fail, and the model then runs alone."""

import os
from pathlib import Path

from intel_spec.errors import IntelSpecError, summarize, was_interrupted
from intel_spec.models.head_folders import as_draft_of
from intel_spec.models.heads.mtp import may_have_mtp
from intel_spec.models.known_drafts import known_draft
from intel_spec.models.pairing import check_pair
from intel_spec.models.sources import Hub, Source, find_source
from intel_spec.progress import gigabytes, say
from intel_spec.routing.info import read_info

_DECLINE = "`--draft-model none` declines it."


def name_to_offer(target: Source) -> str | None:
    """A model with a draft of its own gets none. Nor does a path, which needs no connection."""
    has_own = target.open_folders()[1] or may_have_mtp(target.folder.text_config)
    if has_own or _is_path(target) or read_info(target.folder).needs_executor:
        return None
    return known_draft(target.name) or known_draft(str(target.folder.record.get("source", "")))


def find_offer(name: str, target: Source, hub: Hub) -> tuple[Source | None, bool]:
    """Announces it before any weights are downloaded. Also gives whether it needs translation."""
    try:
        draft = find_source(name, hub=hub, needs="text")
        translates = check_pair(target, draft).translates
        draft = as_draft_of(draft, target)
    except Exception as error:
        say(failure_line(name, error))
        return None, False
    kind = f"a published head ({draft.head.kind})" if draft.head else "a small sibling"
    download = f", with {gigabytes(size)} to download" if (size := draft.bytes_due()) else ""
    say(f"The draft is {name}, {kind}{download}. {_DECLINE}")
    return draft, translates


def failure_line(name: str, error: Exception) -> str:
    """Takes any library's error. A Ctrl-C that is wrapped in one still ends the command."""
    if was_interrupted(error):
        raise error
    is_ours = isinstance(error, IntelSpecError)
    reason = " ".join(str(error).split()) if is_ours else f"{summarize(error)}."
    return f"The draft {name} is left out, so lookups alone guess. {reason}"


def mention_own_draft(target: Source, has_draft: bool) -> None:
    """For a model that has had no offer."""
    if _is_path(target) or (read_info(target.folder).needs_executor and not has_draft):
        return
    if has_draft:
        kind = "the bundle's own" if target.open_folders()[1] else "the model's own head"
        say(f"The draft is {kind}. {_DECLINE}")
    else:
        say(
            f"No draft is known for {target.name}, so lookups guess. --draft-model names one, "
            "and one run of `intel-spec warmup` improves the lookups."
        )


def _is_path(source: Source) -> bool:
    return os.path.exists(Path(source.name).expanduser())  # noqa: PTH110 - as find_source asks

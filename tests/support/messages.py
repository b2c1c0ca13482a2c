"""The lines that an export may print."""

import re

_OURS = re.compile(
    r"This needs about .*|Reusing .* from the cache\.|Its checkpoint is in .*"
    r"|(Downloading|Writing|Converting|Compressing|Cutting|Measuring the bundle).* \.\.\."
    r"|  (done in \d+ s|\d+%|(loading|comparing|timing) the .*|the target writes)"
    r"|  (The|That|Measured|A|Expected|From|OpenVINO GenAI|This draft|Left out) .*\."
)


def assert_only_our_progress(messages):
    assert [line for line in messages.splitlines() if not _OURS.fullmatch(line)] == []

"""Reads the headers of MPEG's frames of sound: those of MP3, its older layers, and AAC."""

import re

_RATES = 44_100, 48_000, 32_000  # MPEG 2 halves them, and MPEG 2.5 halves them again
_LOW = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_KILOBITS = {  # by whether it is MPEG 1, and the layer
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW,
    (False, 3): _LOW,
}
_COUNT = re.compile(
    rb"\0(?:Xing|Info)\0\0\0[\1\3\5\7\11\13\15\17](....)|VBRI.{10}(....)", re.DOTALL
)


def frame_length(head: bytes) -> int:
    """Gives the bytes of the frame that begins so, or 0 if none does."""
    if len(head) < 6 or head[0] != 0xFF or head[1] < 0xE0:
        return 0
    if head[1] & 0xF6 == 0xF0:  # AAC
        return int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    speed, rate, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    if version == 1 or layer == 4 or speed in (0, 15) or rate == 3:
        return 0
    bits = 1000 * _KILOBITS[version == 3, layer][speed - 1]
    hertz = _RATES[rate] >> (2, 0, 1, 0)[version]
    if layer == 1:
        return 4 * (12 * bits // hertz + padding)
    return (72 if layer == 3 and version != 3 else 144) * bits // hertz + padding


def stated_frames(head: bytes) -> int:
    """Gives the frames that an MP3's first one says will follow, or 0 for any other."""
    found = _COUNT.search(head)
    return int.from_bytes(found[1] or found[2]) if found else 0

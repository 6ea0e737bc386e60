"""Bound how deep a body nests and how many values it holds, before a decoder builds any of them.

One byte of msgpack can become a Python list, so a limit on bytes alone does not bound memory.
"""

from itertools import accumulate

from tailrace.wire.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 2**21
# A list or map costs far more to build and check than a number, so it counts as this many more values.
_CONTAINER_WEIGHT = 16
MAX_VALUES_PER_BYTE = 1 + _CONTAINER_WEIGHT

# What follows a msgpack tag: so many bytes, or a length of so many bytes.
_FIXED_BYTES = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), strict=True))
_STRING_LENGTH = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXT_LENGTH = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_CONTAINER_LENGTH = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
# The whole size of a value by its tag, or 0 where the tag alone does not tell.
_SIZES = bytes(
    0
    if 0x80 <= tag < 0xA0 or tag in _STRING_LENGTH | _EXT_LENGTH | _CONTAINER_LENGTH
    else 1 + (tag - 0xA0 if 0xA0 <= tag < 0xC0 else _FIXED_BYTES.get(tag, 0))
    for tag in range(256)
)
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_msgpack(data: bytes | bytearray | memoryview, max_depth: int, max_values: int) -> None:
    """Malformed data may pass: the decoder reports it."""
    position, values, left = 0, 1, 1
    left_in_outer: list[int] = []
    while position < len(data):
        while not left:
            if not left_in_outer:
                return
            left = left_in_outer.pop()
        left -= 1
        tag = data[position]
        if size := _SIZES[tag]:
            position += size
            continue
        width = _STRING_LENGTH.get(tag) or _EXT_LENGTH.get(tag) or _CONTAINER_LENGTH.get(tag, 0)
        length = int.from_bytes(data[position + 1 : position + 1 + width]) if width else tag & 0x0F
        position += 1 + width
        if tag in _STRING_LENGTH or tag in _EXT_LENGTH:
            position += length + (tag in _EXT_LENGTH)
            continue
        left_in_outer.append(left)
        left = 2 * length if tag < 0x90 or tag >= 0xDE else length
        if left > len(data) - position:
            raise RequestError("invalid_request", "the body is not valid msgpack: it is cut short")
        values += left + _CONTAINER_WEIGHT
        _check_values(values, max_values)
        _check_depth(len(left_in_outer), max_depth)


def check_json(data: bytes, max_depth: int, max_values: int) -> None:
    """Malformed data may pass: the decoder reports it."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    _check_values(unescaped.count(b'"') // 2, max_values)
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(_BRACKET_STEPS, _ALL_BUT_BRACKETS)
    separators = outside_strings.count(b",") + outside_strings.count(b":")
    _check_values(separators + len(brackets) // 2 * (1 + _CONTAINER_WEIGHT), max_values)
    _check_depth(max(accumulate(memoryview(brackets).cast("b")), default=0), max_depth)


def _check_values(values: int, limit: int) -> None:
    if values > limit:
        raise RequestError(
            "too_large",
            f"the body holds more than the limit of {limit} values, "
            f"where each list or map counts as {_CONTAINER_WEIGHT} more",
        )


def _check_depth(depth: int, limit: int) -> None:
    if depth > limit:
        raise RequestError("too_large", f"the body's nesting is deeper than the limit of {limit} levels")

"""Tells an entry from other files by its beginning, even if it is damaged. This imports no torch."""

import json
import re

SNIFFED_BYTES = 2**16
# Any three will do, so one may be misspelt, and the keys may come in any order.
_MARKS = re.compile(
    r'"(version|target|contiguity|stride_order|strides)"\s*:|"(status)"\s*:\s*"(?:passing|failing|invalid)"'
    r'|"(calls)"\s*:\s*\[\s*\[|"(program)"\s*:\s*\{\s*"inputs"|"(values)"\s*:\s*\{\s*"(?:kind|high)"'
)


def looks_like_entry(data: bytes) -> bool:
    head = data[:SNIFFED_BYTES].decode(json.detect_encoding(data), errors="replace")
    return head.lstrip().startswith("{") and len(set(_MARKS.findall(head))) >= 3

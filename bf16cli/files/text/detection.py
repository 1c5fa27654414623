"""Tells text from a raw dump by its first bytes."""

import json
import re

from bf16cli.files.request import ReadRequest
from bf16cli.files.text.words import HEX_SUFFIXES

_RAW_SUFFIXES = (".bin", ".raw", ".dump")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", *HEX_SUFFIXES)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f\x7f]|\x1b[^\[]")
# A number or a hex word that stands between separators.
_WORD = re.compile(r"(^|[\s,;\[{(\"])-?(0x)?[0-9a-f_.]{2,}($|[\s,;\]})\"])", re.I)


def is_text(head: bytes, request: ReadRequest) -> bool:
    text = head.decode(json.detect_encoding(head), errors="replace")
    if not text:
        return True
    ascii_share = sum(character.isascii() for character in text) / len(text)
    if _CONTROL.search(text) or not ascii_share:
        return False
    if not request.bits_of and request.suffix not in _RAW_SUFFIXES:
        return ascii_share > 0.7 or bool(re.search(r"[0-9]\s", text))
    # A raw dump is expected here, and a few raw values can happen to be printable.
    is_short_dump = request.suffix in _RAW_SUFFIXES and (len(text) < 5 or "\n" not in text)
    has_words = bool(_WORD.search(text)) and not is_short_dump
    return ascii_share > 0.8 and (has_words or request.suffix in _TEXT_SUFFIXES)

"""How the cases of each language are stored. `fuzz.languages` has all else that is known of a language."""

from collections.abc import Callable
from typing import Any, NamedTuple

from corpus.case import Case
from corpus.fusion.decoding import decode_case
from corpus.fusion.encoding import encode_case
from corpus.fusion.validity import check_case
from corpus.pytorch import encoding, validity
from corpus.pytorch.case import TorchCase
from corpus.schema import expected


class Format(NamedTuple):
    case_type: type[Any]  # a dataclass, with a key of the entry for each field
    encode: Callable[[Any], dict[str, Any]]
    decode: Callable[[dict[str, Any], Callable[[str], bytes]], Any]  # with its attachments; raises EntryError
    check: Callable[[Any], None]  # raises FusionError for an invalid case
    version: int = 1  # of the entry format that first had it, so that older releases open what they can
    attachments: Callable[[Any], dict[str, bytes]] = lambda case: {}  # too large for JSON, by their SHA-256


FUSION = "fusion"  # the language of an entry or a campaign that names none
TORCH = "torch"
FORMATS = {
    FUSION: Format(Case, encode_case, lambda data, _: decode_case(data), check_case),
    TORCH: Format(TorchCase, encoding.encode_case, encoding.decode_case, validity.check_case, 2, encoding.attachments),
}


def language_name(case: object) -> str:
    for name, form in FORMATS.items():
        if isinstance(case, form.case_type):
            return name
    raise TypeError(f"expected a case, got {case!r:.60}")


def known_language(data: Any) -> str:
    return data if type(data) is str and data in FORMATS else expected(f"one of {', '.join(FORMATS)}", data)

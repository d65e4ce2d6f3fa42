"""Reduces a message to its stem: the words that its author wrote, without the values that were filled in."""

import re

BLANK = "_"

_READ = 4000  # characters of a message that are looked at, which bounds the cost of every pattern here
_KEPT = 200

_URL_OR_PATH = re.compile(r"\bhttps?://\S+|(?<![\w/.\\-])(?:[A-Za-z]:\\|~?/|\.\.?/)[\w.+@-]+(?:[/\\][\w.+@-]+)*")
_FILE = re.compile(r"(?<![\w/.-])[\w/.-]+\.(?:cpp|cu|cuh|h|hpp|py|so)\b")
_WORD = re.compile(r"(?<![\w.])-?\d[\w.]*(?:(?<=\de)[-+]\d+)?(?<!\.)|\b[A-Za-z]*(?:Idx|Dim)\.[xyz]\w*|\w+")
# Words whose digits are part of a name, not a count.
_NAMED = re.compile(
    r"_*(?:nv_)?(?:u?int|b?float|complex|b?fp?)(?:8|16|32|64|128)\w*|log(?:2|10|1p)|exp(?:2|m1)|atan2|[1-5]d",
    re.IGNORECASE,
)
_PARALLEL_AXIS = re.compile(r"(?:Idx|Dim)\.[xyz]")
_TENSOR_SUFFIX = re.compile(r"\b(?:ca_pos|produce_pos|maybe_max_produce_pos)\b")
_AXIS_FLAGS = re.compile(r"(?<=\})(?:rf|_p)+\b")  # as in iS7{32}rf
# What stands before a shape, or makes up a symbolic size.
_SHAPE_WORD = re.compile(
    r"\b(?:Bool|Int32|Int|Half|BFloat16|Float|Double|torch\.Size|Max|Min|Mod|FloorDiv|CeilDiv|ModularIndexing)(?=[\[(])"
)
_RUN_OF_BLANKS = re.compile(r"(?<!\w)_(?:[\s,;:*/%+x=-]*_)+(?!\w)")
_DUMP = re.compile(r"""\s*[:=]\s*["'‘]?_(?!\w)(?!(?: [a-z]+\b){3})""")  # noqa: RUF001
_HAS_BLANK = re.compile(r"(?<!\w)_(?!\w)")
_QUOTED_ERROR = re.compile(r"""(Error|Exception)\((['"])(.*)\2\)$""")  # as `repr` gives it
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

_GENERIC = re.compile(
    r"(?:false|0|(?:internal |unknown |unexpected )?(?:error|failure)|assert(?:ion)? ?(?:failed|error)?|failed|todo"
    r"|unreachable(?: code)?|(?:should|must|can)(?: ?not|n't| never) (?:be reached|reach here|get here|happen)"
    r"|not (?:yet )?(?:implemented|supported|found)(?: yet)?|unsupported|unimplemented|unexpected|invalid(?: \w+)?"
    r"|(?:unexpected|unknown|unsupported|unhandled) (?:expr|expression|op|type|case|value)"
    r"|(?:_Map_base|(?:unordered_)?map|vector|array|deque|basic_string)::.*|bad[ _](?:optional|variant|any)[ _]\w+"
    r"|std::\w+(?::.*)?|(?:list|tuple) index out of range|[\W_]*)",
    re.IGNORECASE,
)


def mask(text: str) -> str:
    """`text` with a blank for each path, number, address, shape, and name of a tensor, axis or temporary."""
    text = _FILE.sub(BLANK, _URL_OR_PATH.sub(BLANK, text[:_READ]))
    text = _SHAPE_WORD.sub(BLANK, _TENSOR_SUFFIX.sub(BLANK, _AXIS_FLAGS.sub("", text)))
    text = _without_groups(_WORD.sub(_mask_word, text))
    return " ".join(_RUN_OF_BLANKS.sub(BLANK, text).split())


def stem(message: str) -> str:
    """The masked first line of `message`, up to a colon that values follow, and no sentence."""
    text = mask(_QUOTED_ERROR.sub(r"\1: \3", message.strip().partition("\n")[0][:_READ]))
    for dump in _DUMP.finditer(text):
        if len(re.findall(r"[A-Za-z]{2,}", text[: dump.start()])) >= 3:
            text = text[: dump.start()]
            break
    if len(text) > _KEPT:
        text = text[:_KEPT].rpartition(" ")[0] or text[:_KEPT]
    return text.rstrip(" .,:;!")


def mask_condition(condition: str) -> str:
    """A condition is source text: `rank == 1` is another assert than `rank == 2`, and clang-format may wrap either."""
    pieces = re.split(r"(?<=[=<>] )(\d{1,2})(?![\w.])", condition[:_READ])
    text = " ".join(piece if position % 2 else mask(piece) for position, piece in enumerate(pieces))
    return re.sub(r" (?=[.)])|(?<=\() ", "", text).strip()[:160]


def is_generic(text: str) -> bool:
    """Whether unrelated failures are likely to share this stem."""
    return _GENERIC.fullmatch(text.removesuffix(f": {BLANK}")) is not None


def _mask_word(match: re.Match[str]) -> str:
    word = match.group()
    varies = _PARALLEL_AXIS.search(word) or (any(map(str.isdigit, word)) and not _NAMED.fullmatch(word))
    return BLANK if varies else word


def _without_groups(text: str) -> str:
    """Blanks each bracketed group that holds a blank, or follows one: ranks and nesting vary as much as sizes."""
    pieces: list[str] = []
    opened: list[tuple[str, int]] = []
    for piece in filter(None, re.split(r"([()\[\]{}])", text)):
        if piece in _CLOSERS:
            opened.append((_CLOSERS[piece], len(pieces)))
        pieces.append(piece)
        if opened and piece == opened[-1][0]:
            start = opened.pop()[1]
            group = "".join(pieces[start:])
            before = pieces[start - 1][-2:] if start else ""
            if _HAS_BLANK.search(group) or _HAS_BLANK.search(before) or group in ("[]", "{}"):
                is_call = before[-1:].isalnum()
                # A name and its extent make one blank, or a list of them would not be known for one.
                joined = "" if before.endswith(BLANK) and _HAS_BLANK.search(before) else BLANK
                pieces[start:] = [f"{group[0]}{BLANK}{group[-1]}" if is_call else joined]
    if opened and _HAS_BLANK.search("".join(pieces[opened[0][1] :])):  # the line ended inside a dump
        pieces[opened[0][1] :] = [BLANK]
    return "".join(pieces)

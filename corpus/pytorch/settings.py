"""The compiler's settings that a case may hold. None can name a program or a file: text is one of a few words."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from corpus.pytorch.case import Setting
from fuser import FusionError

MAX_THREADS = 256
_FAULTS = ("compile_error", "runtime_error", "accuracy")
_WORDS = {
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "cpu_backend": ("cpp", "triton"),
    "memory_pool": ("none", "intermediates", "outputs", "combined"),
    "cpp.enable_floating_point_contract_flag": ("off", "on", "fast"),
    "cpp.inject_relu_bug_TESTING_ONLY": _FAULTS,
    "cpp.inject_log1p_bug_TESTING_ONLY": _FAULTS,
    "triton.inject_relu_bug_TESTING_ONLY": _FAULTS,
}


def check_setting(key: str, value: object) -> None:
    """Whether the backend knows the key is for it to say: reading a case loads no compiler."""
    if len(key) > 100 or not all(part.isascii() and part.isidentifier() for part in key.split(".")):
        raise FusionError(f"expected the name of a setting, such as mode or cpp.simdlen, got {key!r:.60}")
    if key in _WORDS:
        fits, wanted = type(value) is str and value in _WORDS[key], f"one of {', '.join(_WORDS[key])}"
    elif key == "threads":
        fits, wanted = type(value) is int and 1 <= value <= MAX_THREADS, f"an integer from 1 to {MAX_THREADS}"
    elif key == "dynamic":
        fits, wanted = type(value) is bool, "true or false"
    else:
        fits = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        wanted = "true, false or a number, since other text could name a program or a file"
    if not fits:
        raise FusionError(f"{key}: expected {wanted}, got {value!r:.60}")


def allowed_settings(settings: Mapping[str, Any], notes: list[str]) -> tuple[tuple[str, Setting], ...]:
    """Those that a case may hold. Each of the others gets a note."""
    kept = []
    for key, value in sorted(settings.items()):
        try:
            check_setting(key, value)
            kept.append((key, value))
        except FusionError:
            notes.append(f"the setting {key:.100} is left out, since an entry cannot hold its value")
    return tuple(kept)


def parse_setting(text: str) -> tuple[str, Setting]:
    """From `KEY=VALUE`. Raises FusionError."""
    key, equals, word = (part.strip() for part in text.partition("="))
    if not equals:
        raise FusionError(f"expected KEY=VALUE, such as mode=max-autotune, got {text!r:.60}")
    value: Setting = {"true": True, "false": False}.get(word.lower(), word)
    for kind in (int, float) if value is word else ():
        try:
            value = kind(word)
            break
        except ValueError:
            continue
    check_setting(key, value)
    return key, value


def compile_keywords(settings: Iterable[tuple[str, Setting]]) -> dict[str, Any]:
    """For `torch.compile`. `threads` is not among them, but goes to `torch.set_num_threads`."""
    options = {key: value for key, value in settings if key != "threads"}
    keywords: dict[str, Any] = {key: options.pop(key) for key in ("dynamic", "mode") if key in options}
    if options and "mode" in keywords:  # torch.compile takes one or the other
        from torch._inductor import list_mode_options

        options = {**list_mode_options(keywords.pop("mode")), **options}
    return keywords | ({"options": options} if options else {})

"""Notes on a conversion's file: the llama.cpp that it needs, what it inherits, and the options that had no effect."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from nybble._dtypes import FLOAT_FORMATS
from nybble._models.conversion.plan import Item, is_mxfp4_experts
from nybble._text import counted

MAY_BE_IDLE = ("type", "method", "imatrix", "calibrate", "calibration_tokens", "original", "requantize", "device")
"""The arguments of `convert` that may turn out to have no effect."""


def version_notes(items: Sequence[Item]) -> Iterator[str]:
    """Yields a note for each thing in the file that only a recent llama.cpp can follow."""
    for format in sorted({item.info.format for item in items} & {"q2_0", "f8_e4m3"}):
        yield f"the file has {format} tensors, which llama.cpp opens as of ggml 1.0; b9222, for one, refuses them"
    if any(item.is_scaled for item in items):
        yield (
            "the file has tensors such as NAME.scale, which llama.cpp applies as of ggml 1.0; "
            "an older release, such as b9222, may refuse it or leave some of them out"
        )


def quantized_source_notes(items: Sequence[Item]) -> Iterator[str]:
    """Yields a note on what became of the matrices that were quantized already."""
    quantized = [item for item in items if item.is_matrix and item.source.quantized_as]
    if changed := [item for item in quantized if not item.keeps_format]:
        formats = ", ".join(sorted({str(item.source.quantized_as) for item in changed}))
        yield (
            f"the source had {counted(len(changed), 'tensor')} in {formats}; the errors are measured against those, "
            "and come on top of what they had lost"
        )
    if any(item.keeps_format and not item.is_free and is_mxfp4_experts(item.source) for item in quantized):
        yield "the experts are mxfp4 in the source, and keep their bytes"
    moved = [item for item in quantized if item.source.quantized_by and item.source.format not in FLOAT_FORMATS]
    if moved:
        yield (
            f"{counted(len(moved), 'tensor')} of the {moved[0].source.quantized_by} checkpoint moved without loss, as "
            f"{', '.join(sorted({item.info.format for item in moved}))}; only --requantize gives those another format"
        )


def unmatched_notes(items: Sequence[Item], unmatched: Collection[str]) -> Iterator[str]:
    """Yields a note on the rounded tensors that the original does not have. Of each kind, it names the first."""
    kinds: dict[str, list[str]] = {}
    for name in (item.info.name for item in items if item.rounds and item.info.name in unmatched):
        kinds.setdefault(re.sub(r"\.[0-9]+\.", ".", name), []).append(name)
    if kinds:
        listed = (first + f" and {len(others)} like it" * bool(others) for first, *others in kinds.values())
        yield (
            f"{counted(sum(map(len, kinds.values())), 'tensor')} had no match in the original, and got the plain "
            f"search: {', '.join(listed)}"
        )


def idle_notes(
    items: Sequence[Item],
    given: Mapping[str, str],
    patterns: Sequence[str],
    weighted: Collection[str],
    *,
    method: str,
    sized: bool,
    matched: bool,
) -> Iterator[str]:
    """Yields a note for each of the `given` options, and of the overrides' `patterns`, that had no effect.

    `weighted` has the tensors of the importance file, and `sized` says whether formats were chosen to fit a size.
    `matched` says whether the model was run by its original's modules.
    """
    matrices = [item for item in items if item.is_matrix]
    winners = [next((each for each in patterns if fnmatchcase(item.info.name, each)), None) for item in matrices]
    unfixed = [item for item, pattern in zip(matrices, winners, strict=True) if pattern is None]
    rounded = {item.info.name for item in items if item.rounds}
    reasons = {}
    if not unfixed:
        reasons["type"] = "the overrides choose every weight matrix's format"
    elif sized and all(item.is_free for item in unfixed):
        reasons["type"] = "the formats were chosen to fit the size"
    if not rounded:
        searching = ("method", "imatrix", "calibrate", "calibration_tokens", *["device"] * (not sized))
        reasons |= dict.fromkeys(searching, "no tensor was rounded to a block format")
    elif rounded <= set(weighted):
        reasons["method"] = "with an importance, both methods do the same search"
    elif rounded.isdisjoint(weighted):
        reasons["imatrix"] = "it has none of the tensors that were rounded to a block format"
    if rounded and method == "fast" and rounded.isdisjoint(weighted) and not sized:
        reasons["device"] = "the fast method does not search"
    if not any(item.rounds_again for item in items):
        reasons["requantize"] = "no quantized tensor changed its format"
    if not matched:
        reasons["original"] = "nybble runs this model by itself" if rounded or sized else reasons["calibrate"]
    if not sized and "calibrate" not in given:
        reasons["calibration_tokens"] = reasons["original"] = "the model is run only to calibrate or to fit a size"
    yield from (f"{name} had no effect: {reasons[option]}" for option, name in given.items() if option in reasons)
    for pattern in (pattern for pattern in patterns if pattern not in winners):
        yield f"the override {pattern!r} had no effect: earlier patterns match all of its tensors"

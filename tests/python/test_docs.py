"""The manual's table of formats says what the library does."""

from pathlib import Path

import nybble as nb
from nybble._formats import LAYOUTS, formats
from reference import ERROR_LIMITS, normal


def works(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError:
        return False
    return True


def row_of(format, path):
    q = nb.quantize(normal(8, 256), format)
    stored = {"GGUF": works(nb.save, path, {"w": q}), "affine": works(q.to_affine), "MNN": works(q.to_mnn)}
    return [
        f"`{format}`",
        str(next(k for k in range(1, 257) if works(nb.quantize, normal(k), format))),
        f"{8 * q.nbytes / (8 * 256):g}",
        ", ".join(layout for layout in LAYOUTS.names if works(q.to_layout, layout)),
        ", ".join(mode for mode in ERROR_LIMITS if works(nb.matmul, normal(256), q, activations=mode)),
        "yes" if works(nb.matmul, q, q) else "",
        ", ".join(name for name, held in stored.items() if held),
    ]


def test_the_table_of_formats(tmp_path):
    text = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    lines = text[text.index("| Format |") :].split("\n\n")[0].splitlines()[2:]
    documented = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert sorted(documented) == sorted(row_of(info.name, tmp_path / "w.gguf") for info in formats() if info.computable)

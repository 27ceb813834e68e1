"""Times a denoising step of FLUX from one GGUF file, loaded by `load_gguf_` and by diffusers' own loader.

The model has FLUX.1's width, and one double and two single blocks, which is the real model's ratio of 19 to 38. Its
weights are random. All variants run in this process, on torch's threads, in turns.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import torch

import nybble as nb
import nybble.torch
from nybble._cli.tables import print_table
from nybble._system.command import processor
from nybble.torch._filling.namings import naming_of

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
PIXELS_PER_TOKEN = 16
"""Along each side of the image."""


def empty_model() -> Any:
    with torch.device("meta"):
        return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2)  # type: ignore[no-untyped-call]


def write_model(path: Path, format: str) -> None:
    """As in the published files, the blocks' matrices are quantized, the other matrices bf16, and the vectors f32."""
    model, tensors = empty_model(), {}
    model.save_config(path.parent)
    state, naming = model.state_dict(), naming_of(model)
    assert naming is not None
    for name, keys in naming.tensors(model):
        if not (parts := [state[key] for key in keys if key in state]):
            continue
        values = torch.randn(torch.cat(parts).shape) / 50
        if name.endswith("_norm.weight"):
            tensors[name.removesuffix("weight") + "scale"] = nb.quantize(values + 1, "f32")
        else:
            stored = "f32" if values.ndim == 1 else format if "_blocks." in name else "bf16"
            tensors[name] = nb.quantize(values, stored, method="fast")
    nb.save(path, tensors, {"general.architecture": "flux"})


def by_diffusers(path: Path, dtype: torch.dtype) -> Any:
    config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)  # type: ignore[no-untyped-call]
    return empty_model().from_single_file(str(path), config=str(path.parent), quantization_config=config, dtype=dtype)


def inputs_for(pixels: int, text_tokens: int) -> dict[str, torch.Tensor]:
    side = torch.arange(pixels // PIXELS_PER_TOKEN).float()
    return {
        "hidden_states": torch.randn(1, len(side) ** 2, 64),
        "encoder_hidden_states": torch.randn(1, text_tokens, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), side, side),
        "txt_ids": torch.zeros(text_tokens, 3),
    }


def step(model: Any, dtype: torch.dtype, inputs: dict[str, torch.Tensor]) -> tuple[float, torch.Tensor]:
    """The seconds that it takes, and its result."""
    cast = {name: value.to(dtype) for name, value in inputs.items()}
    start = time.perf_counter()
    result = model(**cast).sample
    return time.perf_counter() - start, result.double()


def measure(path: Path, dtype: torch.dtype, inputs: dict[str, torch.Tensor], options: argparse.Namespace) -> list[str]:
    by_nybble = nybble.torch.load_gguf_(empty_model(), path, dtype=dtype, activations=options.activations)
    models = by_diffusers(path, dtype), by_nybble
    for model in models:
        step(model, dtype, inputs_for(64, 16))
    theirs, ours = zip(*([step(model, dtype, inputs) for model in models] for _ in range(options.rounds)), strict=True)
    times = [statistics.median(seconds for seconds, _ in steps) for steps in (theirs, ours)]
    lead = statistics.median(their[0] / our[0] for their, our in zip(theirs, ours, strict=True))
    difference = (ours[0][1] - theirs[0][1]).norm() / theirs[0][1].norm()
    return [*(f"{seconds:.2f}" for seconds in times), f"{lead:.2f}", f"{difference:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["q4_k", "q8_0"])
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=DTYPES)
    parser.add_argument("--pixels", nargs="+", type=int, default=[512, 1024], help="each side of the image")
    parser.add_argument("--text-tokens", type=int, default=512, help="FLUX.1-dev has 512, and schnell 256")
    parser.add_argument("--activations", default="auto", help="as for load_gguf_")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{processor()} ({nb.instruction_set()}), {torch.get_num_threads()} threads, torch {torch.__version__}")
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for format in options.formats:
            write_model(path := Path(folder, f"{format}.gguf"), format)
            for pixels in options.pixels:
                inputs = inputs_for(pixels, options.text_tokens)
                for dtype in options.dtypes:
                    rows.append([format, str(pixels), dtype, *measure(path, DTYPES[dtype], inputs, options)])
    headers = ("format", "pixels", "dtype", "diffusers, s", "nybble, s", "nybble's lead", "RMS difference")
    print_table(headers, rows, headers[3:])


if __name__ == "__main__":
    main()

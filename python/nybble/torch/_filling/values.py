"""Reads the part of a file's tensor that fills one of a module's, quantized or as an ordinary tensor."""

import numpy as np
import torch

import nybble as nb
from nybble._dtypes import PLAIN_FORMATS
from nybble._formats import format_info
from nybble._gguf import GgufFile
from nybble._models.conversion.scales import Scale, Scaled
from nybble._tensor import as_tensor
from nybble.torch._filling.sources import Source


def has_whole_blocks(file: GgufFile, source: Source) -> bool:
    """Whether the kernels can take the tensor's bytes in the shape that the module needs."""
    info = format_info(file.infos[source.name].format)
    return info.computable and source.shape[-1] % info.block_size == 0


def stored_rows(file: GgufFile, source: Source) -> nb.Tensor:
    """The source in the file's format. Rows are taken as bytes, so nothing is rounded."""
    stored = as_tensor(file[source.name])
    whole = nb.frombuffer(stored._handle.memory(), stored.format, source.shape)
    runs = [whole[rows] for rows in source.rows] or [whole]
    return runs[0] if len(runs) == 1 else nb.concatenate(runs)


def ordinary(file: GgufFile, source: Source, scale: Scale | None, dtype: torch.dtype) -> torch.Tensor:
    """The source's values, in memory of their own."""
    stored = file[source.name]
    if isinstance(stored, nb.Tensor):
        values = torch.from_numpy(Scaled(stored, scale).floats())
    else:
        values = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype.name))
        np.copyto(values.view(-1).view(torch.uint8).numpy(), stored.reshape(-1).view(np.uint8))
        values = values if scale is None else values * torch.from_numpy(scale).unsqueeze(-1)
    values = values.view(source.shape)
    return _cast(torch.cat([values[rows] for rows in source.rows]) if source.rows else values, dtype)


def is_quantized(file: GgufFile, source: Source) -> bool:
    return file.infos[source.name].format not in PLAIN_FORMATS


def _cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats may be rounded, but a value that the type cannot come near is refused."""
    result = values.to(dtype)
    if dtype in (values.dtype, torch.float64) or (dtype == torch.float32 and values.dtype != torch.float64):
        return result
    lost = (
        values.isfinite() & ~result.float().isfinite()
        if dtype.is_floating_point
        else result.double() != values.double()
    )
    if lost.any():
        raise ValueError(f"it has the value {values[lost][0].item():g}, which the module's {dtype} cannot hold")
    return result

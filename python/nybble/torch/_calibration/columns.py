"""A scale for each column of a matrix, for inputs whose sizes differ by more than any rounding can make up for.

A group of weights shares one step, and so does a block of activations. Where one input is a thousand times another, the
small weights that meet it, and the small inputs beside it, are lost. Moving a factor from each input to its column
evens out both.
"""

import torch
from torch.nn import functional

LEAST_GAIN = 4
"""A matrix gets scales only if they divide its squared error by this, since it is then slower and can do less."""
_BLOCK = 256
_FLOOR = 0.3
_SUMMED_ROWS = 256
_LARGEST = 128
"""The largest weight after scaling, which suits the range of every format, even nvfp4 and f8_e4m3."""


def promising_scales(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor | None:
    """What to divide the columns of `weights[N, K]` by, and multiply the inputs by. `inputs[K]` has their RMS.

    A block's squared error goes with the sum of its weights' squares, times that of its inputs' squares. That is least
    where each column's weights are as large as its inputs, and is then the square of the sum of their products. This
    gives None if even that estimate promises too little.
    """
    squares = torch.zeros_like(inputs)
    for rows in torch.split(weights, _SUMMED_ROWS):
        squares += rows.float().square().sum(0)
    columns, inputs = (squares.double() / len(weights)).sqrt(), inputs.double()
    if not (products := columns * inputs).any():
        return None
    # An input that calibration left quiet may not stay so, and its column must keep its precision.
    products = products.clamp(min=_FLOOR * products[products > 0].median())
    if (_by_block(columns**2) * _by_block(inputs**2)).sum() < LEAST_GAIN * _by_block(products).square().sum():
        return None
    scales, largest = columns / products.sqrt(), torch.maximum(weights.amax(0), -weights.amin(0))
    # A column of zeros needs a scale too, since an adapter may be merged into it. That must not make its input large.
    scales = scales.where(scales > 0, (products.sqrt() / inputs).clamp(max=scales[scales > 0].median()))
    return (scales * (largest / scales).max() / _LARGEST).float()


def _by_block(values: torch.Tensor) -> torch.Tensor:
    return functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK).sum(1)

"""A plain reference for the sampling of `--calibrate auto`."""

from itertools import repeat

import numpy as np

from tiny_models import torch


def share_drawn_as_by(original, copy, tokens):
    """How many of the tokens that `copy` draws, step by step, a whole pass of `original` gives for the same numbers.

    A copy's 8 bits move some draws to a neighbouring token. With another prediction, few would agree.
    """
    from nybble._models.calibration.own_text.sampling import sample

    rows, openings = torch.empty(3, 30, dtype=torch.long), [[5], [6, 7], [8]]
    list(sample(copy, rows, 4, list(map(repeat, openings)), (), [1], tokens))
    assert [row[: len(opening)] for row, opening in zip(rows.tolist(), openings, strict=True)] == openings
    with torch.no_grad():
        sums = original(rows, use_cache=False).logits[..., :tokens].double().softmax(2).cumsum(2).numpy()
    draws = np.array([np.random.default_rng(seed).random(30) for seed in (4, 5, 6)])
    return np.mean((sums[:, 1:-1] < draws[:, 2:, None]).sum(2) == rows[:, 2:].numpy())

"""How `nybble run` picks each token: the likeliest one, or a draw."""

import secrets
from typing import Any

import torch

from nybble._cli.notes import print_note

# With these values a setting changes nothing. Left to itself, transformers would keep only 50 tokens.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
# A temperature near zero overflows the logits. Below this one, it would draw the likeliest token anyway.
_LEAST_TEMPERATURE = 1e-6


def start_sampling(asked: dict[str, Any], seed: int | None, model_config: object) -> tuple[dict[str, Any], str]:
    """Seeds torch. Gives the settings for `generate`, and words by which to repeat the run; neither if it is greedy."""
    given = {name: value for name, value in asked.items() if value is not None}
    if not given:
        return {}, ""
    if given.get("temperature", 1) < _LEAST_TEMPERATURE:
        if len(given) > 1 or seed is not None:
            print_note("the other sampling options had no effect: a temperature of 0 takes the likeliest token")
        return {}, ""
    settings = {name: getattr(model_config, name, None) or neutral for name, neutral in _NEUTRAL.items()} | given
    seed = secrets.randbits(32) if seed is None else seed
    torch.manual_seed(seed)
    words = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in {**settings, "seed": seed}.items())
    return {"do_sample": True, **settings}, f"; sampled with {words}"

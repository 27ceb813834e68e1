"""The fuzzers of the Python readers still work. `make fuzz` runs them at length."""

import importlib
import random

import pytest

from readers import TARGETS
from readers.harness import run_once


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_finds_nothing_in_a_mutation_of_each(needs, name):
    needs("transformers")
    target, generator = importlib.import_module(f"readers.{name}"), random.Random(0)
    for seed in target.seeds():
        assert run_once(target, seed), seed
        if hasattr(target, "mutate"):
            run_once(target, target.mutate(seed, generator))

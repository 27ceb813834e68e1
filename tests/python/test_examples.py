"""The Python examples. test_cmake_package.py builds and runs those in C and C++."""

import runpy
from pathlib import Path

import numpy as np

from reference import nmse

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_expert_layer_is_near_its_float_self():
    run = runpy.run_path(EXAMPLES / "expert_layer.py", run_name="__main__")
    want = []
    for x in run["x"].astype(np.float64):
        scores = np.exp(run["router"] @ x)
        best = np.argsort(scores)[-2:]
        gate, up = run["gate"][best] @ x, run["up"][best] @ x
        each = np.einsum("awh,ah->aw", run["down"][best], gate / (1 + np.exp(-gate)) * up)
        want.append(scores[best] @ each / scores[best].sum())
    assert nmse(run["y"], np.array(want)) < 0.015  # Q4_K loses 0.005, in both gate and up


def test_the_tied_embedding_reads_its_tokens_back(capsys):
    runpy.run_path(EXAMPLES / "tied_embedding.py")
    assert capsys.readouterr().out.splitlines() == ["[7, 999, 42]"] * 2

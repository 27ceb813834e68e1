"""`nybble run` draws its tokens from the distribution that its options describe."""

import re

import numpy as np
import pytest

import nybble as nb
from tiny_models import logits, original_model, original_tokenizer, save_small_model, torch, with_metadata


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_small_model(tmp_path_factory.mktemp("model"), "llama", 64)
    return folder, nb.convert(folder, folder / "model.gguf", "f32").path


def distribution(scores, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-scores)[: top_k or None]
    shares = np.exp((scores[order] - scores.max()) / temperature)
    shares /= shares.sum()
    shares *= (np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])
    return np.bincount(order, shares / shares.sum(), len(scores))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        ({}, "--temperature 0.7", {"temperature": 0.7}),
        ({}, "--top-k 5", {"top_k": 5}),
        ({}, "--top-p 0.3 --temperature 2", {"top_p": 0.3, "temperature": 2}),
        ({}, "--min-p 0.6", {"min_p": 0.6}),
        ({"temp": 0.5, "top_k": 9}, "--top-p 0.8", {"temperature": 0.5, "top_k": 9, "top_p": 0.8}),
        ({"temp": 0.5, "top_k": 9}, "--top-k 0", {"temperature": 0.5}),
    ],
)
def test_the_distribution(nybble, model, tmp_path, monkeypatch, stored, options, expected):
    folder, path = model
    path = with_metadata(path, tmp_path, {f"general.sampling.{key}": value for key, value in stored.items()})
    drawn_from, draw = [], torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda shares, **how: (drawn_from.append(shares), draw(shares, **how))[1])
    assert nybble("run", path, "the ferry", "--max-tokens", 1)[0] == 0
    assert drawn_from == []
    assert nybble("run", path, "the ferry", "--max-tokens", 1, *options.split())[0] == 0
    scores = logits(original_model(folder), original_tokenizer(folder).encode("the ferry").ids)[-1]
    np.testing.assert_allclose(drawn_from[0][0], distribution(np.asarray(scores, "f8"), **expected), rtol=1e-3)


def test_the_seed_that_is_shown_repeats_the_run(nybble, model):
    command = ("run", model[1], "the ferry", "--max-tokens", 12)
    _, output, errors = nybble(*command, "--temperature", 5)
    assert nybble(*command, *re.search("sampled with ([^;\n]+)", errors)[1].split())[1] == output
    assert len({nybble(*command, "--temperature", 5, "--seed", seed)[1] for seed in (0, 1)}) == 2
    for greedy in (("--temperature", 0), ("--top-k", 1), ("--top-p", 0), ("--min-p", 1), ("--temperature", 1e-30)):
        assert nybble(*command, *greedy)[:2] == nybble(*command)[:2]
    assert "no effect" in nybble(*command, "--temperature", 0, "--top-k", 3)[2]


@pytest.mark.parametrize(
    "options", ["--temperature -1", "--temperature nan", "--top-p 1.5", "--min-p x", "--top-k -1", "--seed 1"]
)
def test_a_bad_option_is_named(nybble, model, options):
    status, _, errors = nybble("run", model[1], "hello", *options.split())
    assert status == 2
    assert options.split()[0] in errors

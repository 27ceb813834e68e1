"""`quantize_` on a tiny model of every architecture that transformers has for text. `-s` prints the counts."""

import copy
import warnings
from contextlib import suppress
from statistics import median

import pytest

from shrunken_models import generated_logits, prompt_logits, shrunken_model, text_architectures
from tiny_models import nybble_torch, relative_rms, torch
from torch_models import is_quantized

# Each of these has needed something of its own, so it must not drop out unnoticed.
NEEDED = {"llama", "gpt2", "t5", "bert", "mixtral", "llama4_text", "jetmoe", "mobilebert", "mamba", "rwkv"}


def float_results(model):
    """The logits of each way in which the float model runs."""
    results = {}
    for run in (prompt_logits, generated_logits):
        with suppress(Exception):
            if (logits := logits_by(run, model)).isfinite().all():
                results[run] = logits
    return results


def logits_by(run, model):
    """Runs a copy, since a model may change as it runs, with a seed, since it may hash at random."""
    torch.manual_seed(0)
    return run(copy.deepcopy(model))


def typical_error(actual, expected):
    """The median over the tokens, since the least error can send one of them to another expert."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def check(original, results):
    """Gives the error of the logits. int8 takes rows of any length, so it reaches the most layers."""
    model = copy.deepcopy(original)
    report = nybble_torch.quantize_(model, "int8", activations="float", method="fast")
    matrices = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim > 1}
    assert matrices == {name for layer in report.layers for name in (layer.name, *layer.tied)}
    assert all(is_quantized(model.get_parameter(layer.name)) == (layer.reason is None) for layer in report.layers)
    assert report.quantized
    twin = copy.deepcopy(original)
    for layer in report.quantized:
        twin.get_parameter(layer.name).copy_(model.get_parameter(layer.name).dequantize())
    errors = []
    for run, expected in results.items():
        actual = logits_by(run, model)
        errors.append(typical_error(actual, expected))
        assert relative_rms(actual, logits_by(run, twin)) < 1e-3
    assert max(errors) < 0.1  # Some random models magnify any rounding. The twin shows that it is no more than that.
    return max(errors)


@pytest.mark.slow
def test_every_architecture_gives_nearly_its_float_logits():
    errors, generated, unbuilt, not_run, failures = {}, [], [], [], {}
    for kind in text_architectures():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                model = shrunken_model(kind)
            except Exception:
                unbuilt.append(kind)
                continue
            if not (results := float_results(model)):
                not_run.append(kind)
                continue
            try:
                errors[kind] = check(model, results)
            except Exception as error:
                failures[kind] = repr(error)
                continue
        generated += [kind] * (generated_logits in results)
    print(f"\n{len(errors)} of {len(text_architectures())} pass, and {len(generated)} of them also generate")
    print(f"the median error is {median(errors.values()):.1%}, and the worst {max(errors.values()):.1%}")
    print(f"not built: {', '.join(unbuilt)}\nnot run in float: {', '.join(not_run)}")
    assert failures == {}
    assert set(errors) >= NEEDED
    assert len(errors) > 150
    assert median(errors.values()) < 0.02

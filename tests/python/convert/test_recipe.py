"""What calibration adds to the user's text: the varied text, the stress on a first token, and feedback across rows."""

import numpy as np
import pytest

import nybble as nb
from tiny_models import logits, original_model, original_tokenizer

VALUES = "blk.0.attn_v.weight"


@pytest.fixture(scope="module")
def harm_on(checkpoint, converted, tmp_path_factory):
    """After calibrating on digits, the squared error of the first layer's values on some tokens over the plain one."""
    (digits := tmp_path_factory.mktemp("recipe") / "digits.txt").write_text("1234567890" * 400)
    folder = checkpoint("llama")
    path = nb.convert(folder, digits.with_suffix(".gguf"), "q4_0", calibrate=digits, calibration_tokens=2048).path
    exact = nb.load(converted("llama", "f32"))[VALUES]
    errors = [nb.dequantize(nb.load(each)[VALUES]) - exact for each in (path, converted("llama", "q4_0"))]
    model, inputs = original_model(folder), []
    model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].numpy()))

    def harm(text, tokens):
        logits(model, original_tokenizer(folder).encode(text).ids)
        by_fitted, by_plain = (np.square(inputs[-1][tokens] @ error.T).sum() for error in errors)
        return by_fitted / by_plain

    return harm


def test_the_errors_cancel_on_the_first_token(harm_on):
    """Without the stress this is 0.41."""
    assert harm_on("1", slice(1)) < 0.03


def test_a_narrow_text_still_helps_on_code(harm_on):
    """Without the varied text this is 1.09."""
    assert harm_on("for (auto& row : rows) { total += row.size(); }  // how many cells there are", slice(1, None)) < 0.7

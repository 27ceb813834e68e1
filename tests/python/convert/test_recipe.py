"""What calibration adds to the user's text: the varied text, the stress on a first token, and feedback across rows."""

import numpy as np
import pytest

import nybble as nb
from tiny_models import logits, original_model, original_tokenizer, torch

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


def gradients(tokens, rows, seed):
    """Each 64 rows move along the same eight directions, as a head's do, and a little by themselves."""
    generator, fixed = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(99)
    mixing = torch.block_diag(*torch.randn(rows // 64, 8, 64, generator=fixed))
    return torch.randn(tokens, rows // 8, generator=generator) @ mixing + torch.randn(tokens, rows, generator=generator)


@pytest.mark.parametrize(("rows", "format"), [(192, "q4_0"), (1024, "q2_k"), (64, "iq2_xxs"), (128, "tq2_0")])
def test_later_rows_make_up_for_earlier_ones_by_the_foretold_share(rows, format):
    from nybble.torch._calibration.across_rows import row_feedback

    weights = np.random.default_rng(0).standard_normal((rows, 256)).astype(np.float16)
    feedback, share = row_feedback(gradients(2048, rows, seed=0) * 1e-6)
    across = feedback.quantize(weights, lambda some: nb.quantize(some, format, "best"))
    by_across, by_plain = (
        np.square(gradients(256, rows, seed=1).numpy() @ (nb.dequantize(each) - weights)).sum()
        for each in (across, nb.quantize(weights, format, "best"))
    )
    assert share < 0.4
    assert by_across / by_plain == pytest.approx(share, rel=0.15)


@pytest.mark.parametrize(("shape", "size"), [((512, 128), 1), ((512, 128), 0), ((512, 50), 1), ((1, 64), 1)])
def test_rows_with_nothing_in_common_get_no_feedback(shape, size):
    from nybble.torch._calibration.across_rows import row_feedback

    assert row_feedback(size * torch.randn(shape, generator=torch.Generator().manual_seed(0))) == (None, 1)


def test_the_feedback_that_measuring_finds_reaches_the_file(checkpoint, converted, text, tmp_path, monkeypatch):
    """A random model's rows have little in common, so here each is told to undo the error of the row 32 before it.

    Over the first two steps, the errors u and v - u then have a correlation of -1 / sqrt(2).
    """
    from nybble.torch._calibration.across_rows import RowFeedback

    def undoing(gradient):
        rows = gradient.shape[1]
        return RowFeedback(torch.arange(rows)[None], torch.ones(rows - 32).diag(-32)[None]), 1

    monkeypatch.setattr("nybble._models.calibration.sensitivity.row_feedback", undoing)
    options = {"size": converted("llama", "q5_0").stat().st_size, "calibrate": text, "calibration_tokens": 512}
    result, name = nb.convert(checkpoint("llama"), tmp_path / "out.gguf", **options), "blk.1.attn_q.weight"
    errors = nb.dequantize(nb.load(result.path)[name]) - nb.load(converted("llama", "f32"))[name]
    assert np.corrcoef(errors[:32].ravel(), errors[32:64].ravel())[0, 1] == pytest.approx(-(0.5**0.5), abs=0.1)

"""The quicker steps of `nybble run` give the logits of transformers' own, and leave nothing changed."""

import numpy as np
import pytest

import nybble as nb
from tiny_models import (
    logits_of_each_step,
    nybble_torch,
    original_model,
    relative_rms,
    save_small_model,
    torch,
    transformers,
)
from torch_models import normal

MODELS = [
    ("llama-biases", {}),
    ("llama-dynamic", {}),
    ("mistral", {"sliding_window": 5}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("qwen3-yarn", {"head_dim": 20}),
    ("qwen3moe", {}),
    ("gpt2", {}),
]


@pytest.fixture
def steps(monkeypatch):
    """The module of the steps, with limits so low that a few tokens pass them."""
    from nybble.torch import _token_steps

    monkeypatch.setattr(_token_steps, "_SPARE_TOKENS", 3)
    monkeypatch.setattr(_token_steps, "_MOST_ATTENTION_WORK", 4 * 8 * 10)
    return _token_steps


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize(("name", "changes"), MODELS, ids=[name for name, _ in MODELS])
def test_each_architecture_has_the_originals_logits(tmp_path, name, changes):
    from nybble.torch._generating import generating

    folder = save_small_model(tmp_path / "model", name, 8 if "dynamic" in name else 256, **changes)
    path = nb.convert(folder, tmp_path / "out.gguf", "f16").path
    model = nybble_torch.from_pretrained(path)
    before = [list(vars(module)) for module in model.modules()], transformers.cache_utils.DynamicLayer.update
    for prompt, options in (([7], {}), ([7, 300, 41], {"guidance_scale": 2.0})):
        with generating(model):
            actual = logits_of_each_step(model, prompt, **options)
        assert relative_rms(actual, logits_of_each_step(model, prompt, **options)) < 2e-5
        assert relative_rms(actual[0], logits_of_each_step(original_model(folder), prompt, max_new_tokens=1)[0]) < 5e-3
    assert ([list(vars(module)) for module in model.modules()], transformers.cache_utils.DynamicLayer.update) == before


def test_a_token_needs_none_of_the_operators_that_were_replaced(converted, monkeypatch):
    from nybble.torch._generating import generating

    model = nybble_torch.from_pretrained(converted("qwen3", "q8_0"), activations="float")
    expected = logits_of_each_step(model, [7])
    with generating(model):
        for name in ("linear", "silu", "scaled_dot_product_attention"):
            monkeypatch.setattr(torch.nn.functional, name, None)
        monkeypatch.setattr(torch, "rsqrt", None)
        monkeypatch.setattr(transformers.models.qwen3.modeling_qwen3, "rotate_half", None)
        assert relative_rms(logits_of_each_step(model, [7]), expected) < 2e-5


def test_another_formula_is_not_replaced(steps):
    llama = transformers.models.llama.modeling_llama
    assert steps.quicker_norm(llama.LlamaRMSNorm(32)) is not None
    assert steps.quicker_rotation(llama.apply_rotary_pos_emb) is not llama.apply_rotary_pos_emb
    for forward in (
        lambda x: torch.nn.functional.layer_norm(x, [32], eps=1e-6),
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
    ):
        (norm := llama.LlamaRMSNorm(32)).forward = forward
        assert steps.quicker_norm(norm) is None

    def backward_rotation(q, k, cos, sin):
        return llama.apply_rotary_pos_emb(q, k, cos, -sin)

    for rotation in (backward_rotation, transformers.models.gpt_oss.modeling_gpt_oss.apply_rotary_pos_emb):
        assert steps.quicker_rotation(rotation) is rotation
    assert steps.quicker_norm(transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextRMSNormGated(32)) is None


def test_attention_with_large_scores_and_a_cache_with_room():
    q, (k, v) = 100 * normal(1, 6, 1, 20), normal(2, 1, 2, 50, 20)[..., :37, :]
    nb._core.attend(0.3, q, k, v, out := torch.empty(6, 20))
    expected = torch.softmax(0.3 * q.double().view(2, 3, 20) @ k[0].double().mT, -1) @ v[0].double()
    np.testing.assert_allclose(out, expected.view(6, 20), atol=1e-4)
    with pytest.raises(ValueError, match="differ in size"):
        nb._core.attend(0.3, q, k, v[..., :36, :], out)
    with pytest.raises(ValueError, match="differ in size"):
        nb._core.put_token(q[:, :2], 37, k)

"""Splitting and joining quantized weights, and the model code that does so."""

import copy

import pytest

from tiny_models import VOCABULARY, nybble_torch, relative_rms, torch, transformers
from torch_models import (
    is_quantized,
    normal,
    output_of,
    quantized,
    quantized_keys,
    randomized,
    saved,
    small_model,
    some_ids,
    with_decoded_twin,
)

KINDS = {
    "packed": lambda: torch.nn.Linear(256, 72),
    "rows": lambda: torch.nn.Embedding(72, 256),
    "transposed": lambda: transformers.Conv1D(72, 256),
}


def weight_of(kind="packed", type="q4_k", seed=0, **options):
    return quantized(randomized(KINDS[kind](), seed), type, **{"activations": "float", **options}).weight


@pytest.mark.parametrize("type", ["q4_k", "int4", "nvfp4"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_parts_and_their_join_have_the_same_values(kind, type, mode):
    weight, axis, x = weight_of(kind, type), int(kind == "transposed"), normal(3, 256)
    for split in (lambda w: w.split(16, axis), lambda w: w.chunk(3, axis), lambda w: w.split([1, 31, 35, 5], axis)):
        with getattr(torch, mode)():
            parts = split(weight)
            for part, floats in zip(parts, split(weight.dequantize()), strict=True):
                assert torch.equal(part.dequantize(), floats)
                assert torch.equal(torch.load(saved(part)), part)
                torch.testing.assert_close(x @ (part if axis else part.T), x @ (floats if axis else floats.T))
            assert torch.equal(torch.cat(parts, axis), weight)
            backwards = torch.cat(parts[::-1], axis - 2).dequantize()
        assert torch.equal(backwards, torch.cat(split(weight.dequantize())[::-1], axis))


@pytest.mark.parametrize("type", ["q4_k", "nvfp4"])
@pytest.mark.parametrize("count", [2, 3])  # Only the second gives matrices of whole panels.
def test_a_matrix_as_a_stack(type, count):
    weight = quantized(randomized(torch.nn.Linear(256, 48)), type, activations="float").weight
    for read in (lambda s: s, lambda s: s[-1], lambda s: s[1:], lambda s: s.mT[0], lambda s: torch.cat([s[1:], s])):
        actual, expected = (read(w.view(count, -1, 256)) for w in (weight, weight.dequantize()))
        assert torch.equal(actual.dequantize(), expected)


def test_whole_panels_share_the_memory():
    weight = weight_of()
    part = weight[16:48]
    weight.copy_(weight_of(seed=1))
    assert torch.equal(part.dequantize(), weight.dequantize()[16:48])


def test_a_weight_with_scales_joins_one_without():
    weights = [weight_of(type="nvfp4"), nybble_torch.QuantizedWeight(weight_of(type="nvfp4").quantized, False, "float")]
    assert torch.equal(torch.cat(weights).dequantize(), torch.cat([weight.dequantize() for weight in weights]))


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda w: torch.cat([w, weight_of(type="q6_k")]), "joining q4_k .* and q6_k .* quantize them alike"),
        (lambda w: torch.cat([w, weight_of(activations="int8")]), "activations=float.*activations=int8"),
        (lambda w: torch.cat([w, w], 1), "anything but whole rows"),
        (lambda w: torch.cat([w, w.dequantize()]), "joining with floats"),
        (lambda w: w.chunk(2, 1), "not a run of whole rows"),
        (lambda w: w[::2], "not a run of whole rows"),
        (lambda w: w[5:5], "not a run of whole rows"),
        (lambda w: w.T.reshape(2, 128, 72), "reshaping"),
        (lambda w: w.view(144, 128), "reshaping"),
    ],
)
def test_what_would_cut_or_round_a_block_is_refused(operation, cause):
    with pytest.raises(TypeError, match=cause):
        operation(weight_of())


def test_a_join_fills_a_new_layer_unless_a_view_would_miss_it():
    joined, layer = torch.cat([weight_of(), weight_of(seed=1)]), torch.nn.Linear(256, 144)
    view = layer.weight.data
    for target in (layer.weight, view):
        with pytest.raises(TypeError, match=r"another tensor shares|would expand it"), torch.no_grad():
            target.copy_(joined)
    del view, target
    with torch.no_grad():
        layer.weight.copy_(joined)
    assert isinstance(layer.weight, torch.nn.Parameter)
    assert torch.equal(layer.weight, joined)
    layer.weight.mul_(2)
    assert not torch.equal(layer.weight, joined)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("tokens", "options"), [(5, {}), (5, {"mean_resizing": False}), (-21, {}), (0, {})])
@pytest.mark.parametrize("type", ["q4_k_m", "nvfp4"])
def test_resizing_the_vocabulary_keeps_the_old_rows(tied, tokens, options, type):
    model, twin = with_decoded_twin(small_model("llama", tie_word_embeddings=tied, num_hidden_layers=1), type)
    before, kept = copy.deepcopy(model), VOCABULARY + min(tokens, 0)
    for each in (model, twin):
        torch.manual_seed(0)
        each.resize_token_embeddings(VOCABULARY + tokens, **options)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert (model.config.vocab_size, model.model.embed_tokens.num_embeddings) == (VOCABULARY + tokens,) * 2
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        weight, old, expected = (each.get_parameter(name) for each in (model, before, twin))
        assert (weight.format, weight.quantized.layout) == (old.format, old.quantized.layout)
        assert torch.equal(weight.dequantize()[:kept], old.dequantize()[:kept])
        assert relative_rms(weight.dequantize()[-5:], expected[-5:]) < 0.12
    ids = some_ids() % kept
    assert torch.equal(model(ids).logits[..., :kept], before(ids).logits[..., :kept])


def test_a_resize_that_fails_leaves_the_weight():
    model = quantized(small_model("llama", num_hidden_layers=1))
    expected = output_of(model)
    with pytest.raises(ValueError, match="multiple"):
        model.resize_token_embeddings(700, pad_to_multiple_of=0.5)
    assert is_quantized(model.model.embed_tokens.weight)
    assert torch.equal(output_of(model), expected)


@pytest.mark.parametrize(("width", "type"), [(64, "q4_0"), (64, "nvfp4"), (40, "int8")])
@pytest.mark.parametrize("options", [{}, {"bias": False, "batch_first": True}, {"kdim": 128, "vdim": 192}])
def test_torch_s_attention(width, type, options):
    model, twin = with_decoded_twin(randomized(torch.nn.MultiheadAttention(width, 4, **options)).eval(), type)
    assert quantized_keys(model) == [key for key, value in model.state_dict().items() if value.ndim == 2]
    q = normal(5, 5, width).requires_grad_()
    k, v = normal(5, 5, model.kdim, seed=1), normal(5, 5, model.vdim, seed=2)
    for inputs in [(q, k, v)] if "kdim" in options else [(q, q, q), (q, k, k), (q, k, v), (q[0], k[0], v[0])]:
        actual, expected = model(*inputs)[0], twin(*inputs)[0]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), q)[0] for y in (actual, expected)))
        with torch.inference_mode():
            torch.testing.assert_close(model(*inputs)[0], expected)


@pytest.mark.parametrize(("width", "type"), [(64, "nvfp4"), (40, "int8")])
def test_attention_that_splits_its_weight_compiles(width, type):
    model, q, k = quantized(torch.nn.MultiheadAttention(width, 4).eval(), type), normal(5, width), normal(7, width)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(q, k, k)[0], model(q, k, k)[0])


def test_llama_4_s_experts():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "intermediate_size_mlp": 96, "head_dim": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.Llama4TextConfig(vocab_size=VOCABULARY, **sizes, **counts)
    model, twin = with_decoded_twin(randomized(transformers.Llama4ForCausalLM(config)).eval(), "q4_0")
    experts = [each.model.layers[0].feed_forward.experts for each in (model, twin)]
    assert quantized_keys(experts[0]) == ["gate_up_proj", "down_proj"]
    assert relative_rms(output_of(model), output_of(twin)) < 1e-5
    x = normal(4, 3, 64).index_fill(1, torch.tensor(1), 0).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(x.bmm(each.gate_up_proj).sum(), x)[0] for each in experts))


def test_an_error_names_the_layer_and_the_way_out():
    class Reader(torch.nn.Linear):
        def forward(self, read):
            return read(self.weight)

    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Identity(), Reader(32, 32)))
    quantized(model, "q8_0")
    for read in (
        torch.sum,
        lambda w: w.T * 2,
        lambda w: w[:, 3],
        lambda w: w**2,
        lambda w: w @ w,
        lambda w: torch.ones(32).add_(w.data),
    ):
        with pytest.raises(TypeError, match=r"the quantized weight 0\.1\.weight; call its dequantize.*filter"):
            model(read)
    with pytest.raises(TypeError, match=r"shape=\(16, 32\).* in 0\.1; assign to the rows of the whole"):
        model(lambda w: w[:16].add_(1))


def test_a_resized_model_is_saved(tmp_path):
    model = quantized(small_model("llama", num_hidden_layers=1))
    model.resize_token_embeddings(VOCABULARY + 3, pad_to_multiple_of=8)
    model.save_pretrained(tmp_path)
    assert torch.equal(output_of(type(model).from_pretrained(tmp_path)), output_of(model))

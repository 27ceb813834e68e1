"""A quantized model is saved, loaded, copied and cast like any other, and stays quantized."""

import copy
import pickle
import subprocess
import sys

import pytest

import nybble as nb
from tiny_models import relative_rms, torch, transformers
from torch_models import (
    CONFIGS,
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


@pytest.fixture(params=CONFIGS)
def name(request):
    return request.param


def weights(model):
    return [
        (key, repr(weight), weight.quantized.layout)
        for key, weight in model.state_dict().items()
        if key in quantized_keys(model)
    ]


def assert_same(model, expected):
    assert weights(model) == weights(expected)
    assert torch.equal(output_of(model), output_of(expected))
    assert not any(model.get_parameter(key).requires_grad for key in quantized_keys(model))


def test_a_state_dict_goes_through_a_weights_only_load(name):
    model, other = quantized(small_model(name)), quantized(small_model(name, seed=1))
    assert list(model.state_dict()) == list(small_model(name).state_dict())
    other.load_state_dict(torch.load(saved(model.state_dict()), weights_only=True))
    assert_same(other, model)


def test_a_model_on_the_meta_device_is_filled_by_assignment(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Embedding(640, 256), torch.nn.Linear(256, 40))

    model = quantized(randomized(make()))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with torch.device("meta"):
        other = make()
    other.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    assert weights(other) == weights(model)
    assert [weight.requires_grad for weight in other.parameters()] == [False, False, True]
    assert torch.equal(other(some_ids()), model(some_ids()))
    assert torch.load(tmp_path / "model.pt", map_location="meta")["1.weight"].is_meta
    assert model.to("meta")(some_ids().to("meta")).shape == (2, 9, 40)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_guide_s_way_of_loading_keeps_the_buffers(kind, recwarn):
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.for_model(kind, **CONFIGS["llama"], vocab_size=640, is_decoder=True)
    model = quantized(transformers.AutoModelForCausalLM.from_config(config).eval())
    with no_init_weights():
        other = transformers.AutoModelForCausalLM.from_config(config).eval()
    other.load_state_dict(torch.load(saved(model.state_dict())), assign=True)
    assert_same(other, model)
    assert not [warning for warning in recwarn if "frozen" in str(warning.message)]


def test_assigned_weights_are_tied_again_as_floats_are():
    """Assignment makes a parameter for each key, and torch then casts each into memory of its own."""
    model, other = quantized(small_model("llama")), small_model("llama", seed=1)
    other.load_state_dict(torch.load(saved(model.state_dict())), assign=True)
    other.tie_weights()
    assert other.bfloat16().lm_head.weight is other.model.embed_tokens.weight
    assert_same(other, model.bfloat16())


def test_a_weight_on_the_meta_device_gives_no_values():
    with pytest.raises(ValueError, match="meta device"):
        quantized(torch.nn.Linear(256, 40)).to("meta")(normal(256))


def test_assigned_experts_say_what_they_need():
    model, other = quantized(small_model("qwen3_moe")), small_model("qwen3_moe")
    other.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(TypeError, match="set_experts_implementation"):
        output_of(other)
    other.set_experts_implementation("nybble")
    assert_same(other, model)


def test_a_file_holds_rows_and_a_tied_weight_once():
    model = quantized(small_model("llama", vocab_size=8000))
    table, file = model.lm_head.weight.quantized, saved(model.state_dict())
    assert (table.layout, file.getvalue().count(table.tobytes())) == ("packed", 1)
    loaded = torch.load(file)
    assert loaded["lm_head.weight"]._memory is loaded["model.embed_tokens.weight"]._memory


@pytest.mark.slow
def test_another_process_loads_it_on_the_scalar_kernels(tmp_path, monkeypatch):
    layer = quantized(randomized(torch.nn.Linear(256, 40)))
    torch.save([layer.weight, layer.bias, normal(3, 256), layer(normal(3, 256))], tmp_path / "layer.pt")
    monkeypatch.setenv("NYBBLE_ISA", "scalar")
    check = "w, b, x, y = torch.load('layer.pt'); assert torch.equal(torch.nn.functional.linear(x, w, b), y)"
    subprocess.run([sys.executable, "-c", f"import torch, nybble.torch; {check}"], cwd=tmp_path, check=True)


def test_torch_s_old_file_format():
    model, other = quantized(small_model("llama")), small_model("llama", seed=1)
    file = saved(model.state_dict(), _use_new_zipfile_serialization=False)
    other.load_state_dict(torch.load(file, weights_only=False), assign=True)
    assert torch.equal(output_of(other), output_of(model))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.load(saved(model), weights_only=False),
    ],
)
def test_a_copy_is_equal_tied_and_independent(name, duplicate):
    model = quantized(small_model(name, tie_word_embeddings=True))
    expected, other = output_of(model), duplicate(model)
    assert_same(other, model)
    assert other.lm_head.weight is other.get_input_embeddings().weight
    assert isinstance(other.lm_head.weight, torch.nn.Parameter)
    other.load_state_dict(quantized(small_model(name, seed=1, tie_word_embeddings=True)).state_dict())
    assert torch.equal(output_of(model), expected)
    assert not torch.equal(output_of(other), expected)


def test_loading_floats_quantizes_them(name):
    model, expected = quantized(small_model(name, seed=1), "q4_0"), small_model(name)
    with pytest.warns(UserWarning, match="load them first"):
        model.load_state_dict(expected.state_dict())
    for key in quantized_keys(model):
        weight, floats = model.get_parameter(key), expected.get_parameter(key).detach()
        direct = nb.quantize(floats.mT if weight.transposed else floats, weight.format, "best")
        assert weight.quantized.tobytes() == direct.tobytes(), key


def test_loading_never_expands_or_changes_a_format():
    state = quantized(torch.nn.Linear(256, 16), "q4_k").state_dict()
    with pytest.raises(RuntimeError, match="would expand it"):
        torch.nn.Linear(256, 16).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"q4_k.*q4_0.*without loss"):
        quantized(torch.nn.Linear(256, 16), "q4_0").load_state_dict(state)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_casts(dtype):
    model, dtype = quantized(small_model("llama")), getattr(torch, dtype)
    expected, keys, table = output_of(model), quantized_keys(model), model.lm_head.weight.quantized.tobytes()
    assert quantized_keys(model.to("cpu").to(dtype)) == keys
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.dtype, model.lm_head.weight.quantized.tobytes()) == (dtype, table)
    assert output_of(model).dtype == dtype
    assert relative_rms(output_of(model).float(), expected) < 0.1
    assert output_of(quantized(small_model("llama").to(dtype))).dtype == dtype


def test_autocast(name):
    model, twin = with_decoded_twin(small_model(name, num_experts_per_tok=4))
    with torch.autocast("cpu", torch.bfloat16):
        actual = output_of(model)
    assert actual.dtype == torch.bfloat16
    assert relative_rms(actual.float(), output_of(twin)) < 0.05


def test_inference_mode(name):
    model = quantized(small_model(name))
    with torch.inference_mode():
        actual, other = output_of(model), quantized(small_model(name))
        assert_same(copy.deepcopy(model).to("cpu"), model)
    assert torch.equal(actual, output_of(model))
    assert_same(other, model)


def test_shared_memory_moves_the_bytes():
    model = quantized(small_model("llama"))
    expected = output_of(model)
    assert model.share_memory().lm_head.weight._memory.is_shared()
    assert torch.equal(output_of(model), expected)


def test_sharing_memory_leaves_an_older_view_whole():
    layer = quantized(torch.nn.Linear(8192, 8192), "q8_0")  # large enough that freeing it unmaps it
    view = layer.weight.quantized
    assert layer.share_memory().weight.quantized.tobytes() == view.tobytes()


def test_the_same_bits_at_any_batch_size_and_thread_count():
    layer, x = quantized(randomized(torch.nn.Linear(1024, 512))), normal(70, 1024)
    expected, before = nb.matmul(x, layer.weight.quantized, layer.bias), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with torch.no_grad():
                assert torch.equal(torch.cat([layer(part) for part in x.split([1, 5, 64])]), expected)
            assert torch.equal(layer(x.T.contiguous().T), expected)
    finally:
        torch.set_num_threads(before)


def test_products_in_every_orientation():
    weight = quantized(randomized(torch.nn.Linear(64, 40)), "q4_0", activations="float").weight
    x, y = normal(2, 3, 64), normal(2, 3, 40)
    for product in (
        lambda w: x @ w.T,
        lambda w: y @ w,
        lambda w: w @ x.mT,
        lambda w: w @ x[0, 0],
        lambda w: w.T @ y[0].T,
        lambda w: torch.mm(x[0], w.T),
        lambda w: torch.addmm(y[1], x[0], w.T),
        lambda w: torch.nn.functional.linear(y, w.T, x[0, 0]),
        lambda w: torch.nn.functional.linear(x[:0], w),
        lambda w: torch.nn.functional.linear(torch._neg_view(x), w),
    ):
        torch.testing.assert_close(product(weight), product(weight.dequantize()))
    with pytest.raises(ValueError, match="40"):
        x @ weight
    with pytest.raises(TypeError, match="float64"):
        torch.matmul(x.double(), weight.T)


def test_a_table_can_be_indexed_and_sliced():
    table = quantized(randomized(torch.nn.Embedding(50, 64)), "q4_0").weight
    for key in (3, -1, slice(4, 9), slice(None, None, 7), [1, -2], torch.tensor([[0, 49]]), (slice(5), slice(8))):
        assert torch.equal(table[key], table.dequantize()[key])
    for lookup in (lambda: table[50], lambda: torch.nn.functional.embedding(torch.tensor([50]), table)):
        with pytest.raises(IndexError, match="50"):
            lookup()
    packed = quantized(randomized(torch.nn.Linear(64, 50)), "q4_0").weight
    assert torch.equal(packed[5], packed.dequantize()[5])
    assert [part.format for part in (table[:], packed[:32])] == ["q4_0", "q4_0"]

"""`load_gguf_` on modules of any class, whose own names the file has."""

import copy
import re

import numpy as np
import pytest

import nybble as nb
from diffusion_models import with_llama_cpps_names, write_gguf
from reference import decoded, normal
from tiny_models import nybble_torch, relative_rms, torch, transformers
from torch_models import is_quantized, output_of, quantized_keys, randomized, small_model

nn = getattr(torch, "nn", None)


def network():
    layers = nn.Conv1d(4, 8, 32), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 5)
    return randomized(nn.Sequential(*layers))


def stored(module, format="q4_0"):
    """Every tensor whose rows are whole blocks is quantized, whatever its layer."""
    return {
        key: nb.quantize(value, format)
        if value.ndim > 1 and value.shape[-1] % 32 == 0
        else value.reshape(value.shape or 1)
        for key, value in module.state_dict().items()
    }


def decoded_twin(module, tensors):
    twin = copy.deepcopy(module).eval()
    floats = {name: torch.from_numpy(decoded(q)) for name, q in tensors.items() if isinstance(q, nb.Tensor)}
    twin.load_state_dict(tensors | floats)
    return twin


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_gets_the_files_values(path, device):
    original, x = network(), torch.from_numpy(normal(3, 4, 95))
    original(x)  # This moves the batch norm's buffers, of which one is an integer with no axes.
    tensors = stored(original)
    nb.save(path, tensors)
    module = randomized(network(), 1).to(device)
    module[4].bias.requires_grad_(False)
    with torch.inference_mode(), torch.device(device):
        assert nybble_torch.load_gguf_(module, path, activations="float") is module
    path.write_bytes(bytes(path.stat().st_size))  # Nothing is left in the file.

    assert quantized_keys(module) == ["3.weight", "5.weight"]
    assert module[3].weight.quantized.tobytes() == tensors["3.weight"].tobytes()
    assert torch.equal(module[1].num_batches_tracked, torch.tensor(1))
    assert [name for name, _ in module.named_buffers()] == [name for name, _ in original.named_buffers()]
    assert relative_rms(module(x).detach(), decoded_twin(original, tensors)(x).detach()) < 1e-5
    module(x).sum().backward()
    assert [name for name, each in module.named_parameters() if each.grad is None] == ["3.weight", "4.bias", "5.weight"]


def test_the_filter_decodes_layers_and_another_file_replaces_the_first(path):
    module = network()
    nb.save(path, first := stored(module))
    nybble_torch.load_gguf_(module, path, filter=lambda layer, name: name != "5")
    assert quantized_keys(module) == ["3.weight"]
    np.testing.assert_array_equal(module[5].weight.detach(), decoded(first["5.weight"]))
    nb.save(path, stored(network(), "q8_0"))
    nybble_torch.load_gguf_(module, path)
    assert (module[3].weight.format, module[5].weight.format) == ("q8_0", "q8_0")


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_a_transformers_model_on_the_meta_device(path, name):
    """Its rotary frequencies are in no file, and its output layer may be tied."""
    original = small_model(name)
    tensors = stored(original, "q8_0")
    is_tied = original.config.tie_word_embeddings
    write_gguf(path, {key: value for key, value in tensors.items() if key != "lm_head.weight" or not is_tied})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(original.config))
    nybble_torch.load_gguf_(model, path, activations="float")
    assert is_quantized(model.lm_head.weight)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied
    assert any("experts" in key for key in quantized_keys(model)) == (name == "qwen3_moe")
    assert relative_rms(output_of(model), output_of(decoded_twin(original, tensors))) < 1e-4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_own_transformer(path):
    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2)

    nb.save(path, tensors := stored(original := randomized(encoder())))
    model = nybble_torch.load_gguf_(encoder().to("meta"), path, activations="float")
    assert len(quantized_keys(model)) == 2 * 4
    x, padding = torch.from_numpy(normal(2, 5, 64)), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        ours, theirs = (each(x, src_key_padding_mask=padding) for each in (model, decoded_twin(original, tensors)))
    assert relative_rms(ours[~padding], theirs[~padding]) < 1e-5


def test_a_t5_encoder_with_llama_cpps_names(needs, path):
    """The gguf package knows the names. init_empty_weights has undone the tie of the two embeddings."""
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=8, d_ff=96, num_layers=2, feed_forward_proj="gated-gelu"
    )
    original, ids = randomized(transformers.T5EncoderModel(config)), torch.arange(0, 96, 3)[None]
    nb.save(path, with_llama_cpps_names(tensors := stored(original), 2))
    with needs("accelerate").init_empty_weights():
        model = transformers.T5EncoderModel(config)
    nybble_torch.load_gguf_(model, path, activations="float")
    assert len(quantized_keys(model)) == 2 + 2 * 7
    with torch.no_grad():
        assert relative_rms(model(ids)[0], decoded_twin(original, tensors)(ids)[0]) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_tensor_has_the_dtype_that_from_pretrained_gives_it(path, dtype):
    """T5's feed-forward outputs overflow f16."""
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=8, d_ff=96, num_layers=1)
    model, dtype = transformers.T5EncoderModel(config), getattr(torch, dtype)
    model.save_pretrained(path.parent)
    expected = transformers.T5EncoderModel.from_pretrained(path.parent, dtype=dtype).state_dict()
    state = nybble_torch.load_gguf_(model, write_gguf(path, stored(model)), dtype=dtype).state_dict()
    assert {key: value.dtype for key, value in state.items()} == {key: value.dtype for key, value in expected.items()}
    assert model(torch.tensor([[1, 2]]))[0].dtype == dtype


@pytest.mark.parametrize(("format", "stays"), [("q8_0", True), ("q4_k", False), ("bf16", False)])
def test_tensors_that_comfyui_stores_in_rows_of_256(path, format, stays):
    """A matrix stays quantized if its own rows are whole blocks too."""
    module = nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.Linear(320, 8, bias=False))
    shapes = {key: list(value.shape) for key, value in module.state_dict().items()}
    tensors = {key: nb.quantize(value.reshape(-1, 256), format) for key, value in module.state_dict().items()}
    nybble_torch.load_gguf_(module, write_gguf(path, tensors, "sdxl", "model.diffusion_model.", shapes))
    assert quantized_keys(module) == ["1.weight"] * stays
    for key, value in module.state_dict().items():
        np.testing.assert_array_equal(value.dequantize(), nb.dequantize(tensors[key]).reshape(shapes[key]))


@pytest.mark.parametrize(("format", "keeps"), [("nvfp4", True), ("nvfp4", False), ("f8_e4m3", True), ("f16", False)])
def test_a_further_scale_is_applied(path, format, keeps):
    module, q = nn.ModuleDict({"output": nn.Linear(64, 8, bias=False)}), nb.quantize(normal(8, 64), format)
    nb.save(path, {"output.weight": q, "output.scale": np.float32([0.25])})
    weight = nybble_torch.load_gguf_(module, path, filter=lambda *_: keeps).output.weight.detach()
    assert is_quantized(weight) == keeps
    np.testing.assert_array_equal(weight.dequantize(), nb.dequantize(q) / 4)


def assert_refused(module, path, cause, kind=ValueError):
    def state():
        tensors = (*module.named_parameters(), *module.named_buffers())
        return module.training, [(name, id(each), each._version) for name, each in tensors]

    before = state()
    with pytest.raises(kind, match=cause):
        nybble_torch.load_gguf_(module, path)
    assert state() == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"5.bias": None}, "1 tensor missing from the file: 5.bias"),
        ({"6.\x1b[2J": normal(2)}, "1 tensor left over in the file: 6.\\x1b[2J"),
        ({str(index): normal(2) for index in range(9)}, "9 tensors left over in the file: 0; 1; 2; and 6 more"),
        ({"5.weight": normal(96, 5)}, "1 tensor of another shape: 5.weight is [96, 5] where the module has [5, 96]"),
        ({"5.bias": None, "bias": normal(5)}, "missing from the file: 5.bias\n  1 tensor left over in the file: bias"),
        ({"5.bias": np.full(5, 65536, "f")}, "5.bias: it has the value 65536, which the module's torch.float16 cannot"),
        ({"1.num_batches_tracked": np.float16([0.5])}, "the value 0.5, which the module's torch.int64 cannot hold"),
        ({"5.weight": nb.frombuffer(bytes(15 * 36), "q8_1", (5, 96))}, "q8_1"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, changes, cause):
    nb.save(path, {name: value for name, value in (stored(network()) | changes).items() if value is not None})
    assert_refused(network().half(), path, f"(?s)^{re.escape(str(path))}: .*{re.escape(cause)}")


@pytest.mark.parametrize("shape", [[5, 95], [5.0, 96.0], ["5", "96"]])
def test_an_original_shape_that_is_wrong(path, shape):
    write_gguf(path, stored(network()), shapes={"5.weight": shape})
    assert_refused(network(), path, "orig_shape.5.weight is not a list of integers whose product is the tensor's size")


def test_a_file_that_is_cut_short_or_absent(path):
    assert_refused(network(), path, "model.gguf", FileNotFoundError)
    nb.save(path, stored(network()))
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(network(), path, "model.gguf")


def test_an_interruption_changes_nothing(path, monkeypatch):
    def interrupt(layer, name, value):
        if is_quantized(value) and layer.out_features == 5:
            raise KeyboardInterrupt
        nn.Module.__setattr__(layer, name, value)

    nb.save(path, stored(module := network()))
    monkeypatch.setattr(nn.Linear, "__setattr__", interrupt)
    assert_refused(module, path, None, KeyboardInterrupt)


def test_tied_tensors_must_agree(path):
    module = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
    different = stored(module)
    module[1].weight = module[0].weight
    nb.save(path, different)
    assert_refused(module, path, "tensors 0.weight and 1.weight differ, but the module ties them")
    nb.save(path, stored(module))
    nybble_torch.load_gguf_(module, path)
    assert is_quantized(module[0].weight)
    assert module[1].weight is module[0].weight


def test_a_buffer_over_a_parameters_memory_has_its_own_values(path):
    module = nn.Linear(32, 2)
    module.register_buffer("first_bias", module.bias.detach())
    nb.save(path, stored(module) | {"first_bias": np.float32([7, 8])})
    assert dict(nybble_torch.load_gguf_(module, path).named_buffers())["first_bias"].tolist() == [7, 8]


@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_computed_tensor_without_values_is_refused(path, is_buffer):
    nb.save(path, stored(module := network()))
    if is_buffer:
        module[2].register_buffer("mask", torch.ones(3, device="meta"), persistent=False)
    else:
        module[2].mask = torch.ones(3, device="meta")
    assert_refused(module, path, r"2.mask is on the meta device.*init_empty_weights")


def test_modules_that_cannot_be_filled(needs, path):
    nb.save(path, stored(network()))
    assert_refused(needs("accelerate").cpu_offload(network(), "cpu"), path, "0.weight is offloaded")
    with pytest.raises(ValueError, match="weight has no shape yet"):
        nybble_torch.load_gguf_(nn.LazyLinear(5), path)
    with pytest.raises(TypeError, match="the module is a dict"):
        nybble_torch.load_gguf_({}, path)
    with pytest.raises(TypeError, match="dtype is 'bf16'"):
        nybble_torch.load_gguf_(network(), path, dtype="bf16")
    with pytest.raises(ValueError, match="activations is 'int4'"):
        nybble_torch.load_gguf_(network(), path, activations="int4")

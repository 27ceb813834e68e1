"""Small models for `quantize_`, and the float models that they must agree with."""

import copy
import io

from tiny_models import VOCABULARY, nybble_torch, torch, transformers

_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "max_position_embeddings": 64}
_TWO_OF_FOUR = {**_DECODER, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {**_DECODER, "tie_word_embeddings": True, "attention_bias": True},
    "gpt2": {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "qwen3_moe": {**_TWO_OF_FOUR, "num_experts": 4, "moe_intermediate_size": 96},
    # Transposed stacks with biases, whose gate and up are interleaved.
    "gpt_oss": {**_TWO_OF_FOUR, "num_local_experts": 4, "intermediate_size": 64, "rope_parameters": None},
}


def small_model(name, seed=0, **changes):
    options = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, **CONFIGS[name], **changes}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **options))
    return randomized(model, seed).eval()


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.07, generator=generator)
    return model


def quantized(model, type="q4_k_m", **options):
    nybble_torch.quantize_(model, type, method="fast", **options)
    return model


def with_decoded_twin(model, type="q4_k_m", **options):
    """The model quantized, and a frozen copy in which torch computes with the same weights as floats."""
    twin = copy.deepcopy(model).requires_grad_(False)
    state = quantized(model, type, **{"activations": "float", **options}).state_dict()
    twin.load_state_dict({key: value.dequantize() if is_quantized(value) else value for key, value in state.items()})
    return model, twin


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def is_quantized(tensor):
    return isinstance(tensor, nybble_torch.QuantizedWeight)


def quantized_keys(model):
    return [key for key, value in model.state_dict().items() if is_quantized(value)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def some_ids(*shape):
    return torch.randint(VOCABULARY, shape or (2, 9), generator=torch.Generator().manual_seed(0))


def output_of(model):
    with torch.no_grad():
        return model(some_ids()).logits


def load(folder, config=None, **options):
    options |= {"quantization_config": config} if config else {}  # None would replace the folder's own.
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_model(actual, expected, run=lambda model: model(some_ids())[0]):
    """The same weights, held and tied in the same way, and the same bits from them."""

    def summary(tensor):
        if not is_quantized(tensor):
            return tensor.dtype, tensor.shape, tensor.float().numpy().tobytes()
        values = tensor.dequantize().float().numpy().tobytes()
        return tensor.dtype, tensor.transposed, tensor.activations, tensor.quantized.tobytes(), values

    assert quantized_keys(expected)
    assert dict(actual.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    state = actual.state_dict()
    assert [key for key, tensor in expected.state_dict().items() if summary(state[key]) != summary(tensor)] == []
    with torch.no_grad():
        assert torch.equal(run(actual), run(expected))

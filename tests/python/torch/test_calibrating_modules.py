"""`quantize_` with `calibration`: what it gains, whatever the model's dataflow, and what it leaves alone."""

import copy
import random
import warnings

import numpy as np
import pytest

import diffusion_models
from marks import slow_except
from tiny_models import VOCABULARY, nybble_torch, relative_rms, torch, transformers
from torch_models import assert_same_model, is_quantized, load, normal, output_of, randomized, saved, small_model

nn = torch and torch.nn
WIDTH = 64


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def correlated(*shape, seed=0):
    """Inputs that lie near eight directions, so that calibration has much to gain."""
    return normal(*shape[:-1], 8, seed=seed) @ normal(8, shape[-1], seed=99) + normal(*shape, seed=seed + 50) / 10


def ids(*shape, seed=0):
    """Few distinct tokens have the same effect."""
    return torch.randint(3, 12, shape, generator=torch.Generator().manual_seed(seed))


def mlp(width=WIDTH):
    return randomized(nn.Sequential(nn.Linear(width, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)))


def calibrated(model, batches, type="q4_0", **options):
    """A quantized copy, and its report by the weights' names."""
    model = copy.deepcopy(model)
    report = nybble_torch.quantize_(model, type, calibration=batches, **options)
    return model, {layer.name: layer for layer in report.quantized}


def error_share(model, quantized, run, type="q4_0"):
    """The RMS error with calibration, over that without."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without calibration")
        plain = calibrated(model, None, type)[0]
    expected = run(model).float()
    return float((run(quantized).float() - expected).norm() / (run(plain).float() - expected).norm())


def bits_of(model):
    state = model.state_dict()
    return {key: value.dequantize().float().numpy().tobytes() for key, value in state.items() if is_quantized(value)}


def tokens_of(layers):
    return {name: layer.calibration_tokens for name, layer in layers.items()}


# Features of very different sizes


def classifier(sizes, offset=0):
    """A network whose first layer standardizes its features, and a source of labelled examples for it."""
    centres = normal(16, len(sizes)) * (32 / len(sizes)) ** 0.5 * 1.5
    model = nn.Sequential(nn.Linear(len(sizes), 16))
    model[0].weight.copy_(centres / sizes)
    model[0].bias.copy_(-centres.square().sum(1) / 2 - offset * centres.sum(1))

    def examples(count, seed):
        labels = torch.arange(count) % 16
        return (centres[labels] + normal(count, len(sizes), seed=seed) + offset) * sizes, labels

    return model, examples


def shuffled_sizes(count):
    return torch.logspace(0, 3, count)[normal(count).argsort()]


@pytest.mark.parametrize(
    ("features", "offset", "type"), [(256, 0, "q4_k_m"), (256, 3, "q4_k_m"), (64, 0, "q4_k_m"), (100, 0, "int4")]
)
def test_features_that_range_from_1_to_1000_keep_their_accuracy(features, offset, type):
    model, examples = classifier(shuffled_sizes(features), offset)
    x, labels = examples(1000, seed=1)
    quantized, layers = calibrated(model, examples(512, seed=2)[0].split(64), type)
    plain = calibrated(model, None, type)[0]
    exact, without, with_it = ((each(x).argmax(1) == labels).float().mean() for each in (model, plain, quantized))
    print(f"{exact:.1%} as floats, {without:.1%} without calibration, and {with_it:.1%} with it")
    assert (exact > 0.99, without < 0.9, with_it > 0.99) == (True, True, True)
    assert layers["0.weight"].column_scales
    assert layers["0.weight"].error == pytest.approx(
        relative_rms(quantized[0].weight.dequantize().numpy(), model[0].weight.numpy()), rel=1e-3
    )


@pytest.mark.parametrize("type", ["q4_0", "nvfp4", "f8_e4m3"])
def test_a_weight_with_column_scales_is_saved_cast_and_differentiated(type):
    model, examples = classifier(shuffled_sizes(WIDTH))
    x = examples(256, seed=1)[0]
    x[:, 0], model[0].weight[:, 1] = 0, 0
    quantized, layers = calibrated(model, [x], type)
    assert layers["0.weight"].column_scales == (type != "f8_e4m3")  # A float format has no steps to share.
    floats = quantized[0].weight.dequantize()
    assert relative_rms(floats[:, 0].numpy(), model[0].weight[:, 0].numpy()) < 0.5
    model.load_state_dict(torch.load(saved(quantized.state_dict()), weights_only=True), assign=True)
    assert torch.equal(model(x), quantized(x))
    assert relative_rms(model.half()(x.half()).float().numpy(), quantized(x).numpy()) < 0.02
    with torch.enable_grad():
        quantized(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad[0], floats.sum(0))


def with_uneven_inputs(name):
    """A language model whose layers get column scales, since its norms' gains range from 1 to 1000."""
    model = small_model(name, tie_word_embeddings=False, **{"n_embd" if name == "gpt2" else "hidden_size": WIDTH})
    sizes = shuffled_sizes(WIDTH)
    for key, parameter in model.named_parameters():
        if key.endswith(("norm.weight", "ln_1.weight", "ln_f.weight")):
            parameter *= sizes
        elif key.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
            parameter /= sizes
    model.lm_head.weight /= sizes
    for block in model.transformer.h if name == "gpt2" else ():
        block.attn.c_attn.weight /= sizes[:, None]
    quantized, layers = calibrated(model, [torch.arange(256).view(8, 32) % VOCABULARY], "q8_0")
    assert sum(layer.column_scales for layer in layers.values()) >= 3
    return model, quantized


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_with_column_scales_is_copied_saved_and_resized(name, tmp_path):
    model, quantized = with_uneven_inputs(name)
    expected = output_of(quantized)
    assert relative_rms(expected.numpy(), output_of(model).numpy()) < 0.05
    quantized.save_pretrained(tmp_path)
    twin = load(tmp_path)
    assert_same_model(twin, quantized)
    twin.load_state_dict(copy.deepcopy(quantized).state_dict())
    assert torch.equal(output_of(twin), expected)
    with pytest.raises(RuntimeError, match="has no scales; load it with assign=True"):
        calibrated(model, None, "q8_0")[0].load_state_dict(quantized.state_dict())

    old = quantized.lm_head.weight.dequantize()
    quantized.resize_token_embeddings(VOCABULARY + 3)
    new = quantized.lm_head.weight.dequantize()
    assert torch.equal(new[:VOCABULARY], old)
    assert relative_rms(new[-1].numpy(), old.mean(0).numpy()) < 0.05
    quantized.resize_token_embeddings(VOCABULARY)
    assert torch.equal(output_of(quantized), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("type", ["q8_0", "nvfp4"])
def test_a_weight_with_column_scales_takes_a_merge_and_other_writes(type, transposed):
    sizes = shuffled_sizes(WIDTH)
    layer = transformers.pytorch_utils.Conv1D(10, WIDTH) if transposed else nn.Linear(WIDTH, 10)
    turned = torch.t if transposed else torch.detach
    floats, change, x = normal(10, WIDTH) / sizes, normal(10, WIDTH, seed=1) / sizes, normal(256, WIDTH) * sizes
    floats[:, sizes.argmax()] = 0
    layer.weight.copy_(turned(floats))
    quantized, layers = calibrated(layer, [x], type)
    assert layers["weight"].column_scales

    def assert_is(expected):
        error = relative_rms((quantized(x) - layer.bias).numpy(), (x @ expected.T).numpy())
        assert error < (0.03 if type == "q8_0" else 0.25)

    quantized.weight.data += turned(change)
    assert_is(floats + change)
    quantized.weight.mul_(-2)
    assert_is(-2 * (floats + change))
    with pytest.warns(UserWarning, match="floats that are loaded"):
        quantized.load_state_dict(layer.state_dict())
    assert_is(floats)
    if type == "nvfp4":
        with pytest.raises(ValueError, match="too large for nvfp4"):
            quantized.weight.mul_(100)
        assert_is(floats)


def test_a_weight_that_its_model_splits_gets_16_bit_activations_in_place_of_column_scales():
    class Halves(nn.Linear):
        def forward(self, x):
            return sum(x @ half.T for half in self.weight.chunk(2))

    model, x = randomized(Halves(WIDTH, WIDTH)), normal(256, WIDTH)
    assert calibrated(model, [x])[1]["weight"].activations == "auto"
    model.weight[:, ::2], x[:, ::2] = 0, normal(256, WIDTH // 2, seed=1) * 1000
    quantized, layers = calibrated(model, [x])
    assert (layers["weight"].column_scales, layers["weight"].activations) == (False, "int16")
    assert relative_rms(quantized(x).numpy(), model(x).numpy()) < 0.15
    plain = calibrated(model, None)[0]
    plain.load_state_dict(quantized.state_dict())
    assert torch.equal(plain(x), quantized(x))
    assert calibrated(model, [x], activations="int8")[1]["weight"].activations == "int8"


# Types


@pytest.mark.parametrize("type", slow_except("q4_k_m", ["q4_k_m", "q8_0", "nvfp4", "tq2_0", "iq2_xxs", "iq1_s"]))
def test_calibration_lowers_the_error_on_other_inputs(type):
    model = randomized(nn.Sequential(nn.Linear(256, 32)))
    quantized, layers = calibrated(model, [correlated(4, 128, 256)], type, activations="float")
    assert error_share(model, quantized, lambda each: each(correlated(64, 256, seed=1)), type) < 0.5
    assert (layers["0.weight"].calibration_tokens, layers["0.weight"].column_scales) == (512, False)


def test_below_2_5_bits_only_a_weight_without_calibration_is_warned_of():
    model = randomized(nn.Sequential(nn.Linear(256, 16)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        calibrated(model, [correlated(64, 256)], "tq2_0")
    with pytest.warns(UserWarning, match="it was given 5 tokens, and needs 32") as caught:
        calibrated(model, [correlated(5, 256)], "tq2_0")
    assert ["ruins most models" in str(each.message) for each in caught] == [False, True]


@pytest.mark.parametrize("type", ["int4", "int8"])
def test_a_format_without_feedback_takes_the_inputs_as_an_importance(type):
    model, sizes = randomized(nn.Sequential(nn.Linear(128, WIDTH))), torch.ones(128)
    sizes[:8] = 6
    quantized, layers = calibrated(model, [normal(256, 128) * sizes], type, activations="float")
    assert not layers["0.weight"].column_scales
    assert error_share(model, quantized, lambda each: each(normal(256, 128, seed=1) * sizes), type) < 0.95


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_of_16_bits(dtype):
    dtype = getattr(torch, dtype)
    model = mlp().to(dtype)
    quantized = calibrated(model, [correlated(256, WIDTH).to(dtype)])[0]
    assert error_share(model, quantized, lambda each: each(correlated(64, WIDTH, seed=1).to(dtype))) < 0.7


def test_the_callers_modes_do_not_hide_the_products():
    x = correlated(256, WIDTH)
    expected = bits_of(calibrated(mlp(), [x])[0])
    with torch.inference_mode():
        assert bits_of(calibrated(mlp(), [x.clone()])[0]) == expected
    with torch.autocast("cpu"):
        assert set(tokens_of(calibrated(mlp(), [x])[1]).values()) == {256}

    class Inferring(nn.Sequential):
        forward = torch.inference_mode()(nn.Sequential.forward)

    assert bits_of(calibrated(Inferring(*mlp()), [x])[0]) == expected


# Dataflow


def test_any_dataflow():
    class Tangle(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.extra = nn.Embedding(16, WIDTH), nn.Embedding(16, WIDTH)
            self.twice, self.never, self.by_hand, self.rare = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.conv, self.head = transformers.pytorch_utils.Conv1D(WIDTH, WIDTH), nn.Linear(WIDTH, 16)
            self.head.weight = self.table.weight

        def forward(self, ids):
            start = self.table(ids) + self.extra(ids) / 8  # What cannot be calibrated must not hide the gain.
            x = self.twice(self.twice(start).relu_()) + self.rare(start[0, 0]) / 8
            return self.head(self.conv(x @ self.by_hand.weight.T) + start)

    model = randomized(Tangle())
    quantized, layers = calibrated(model, [ids(4, 32), ids(2, 16)])
    assert {name[:-7]: layer.calibration_tokens or layer.uncalibrated for name, layer in layers.items()} == {
        "table": 160,
        "extra": "it is only looked up",
        "twice": 320,
        "never": "the batches gave it no input",
        "by_hand": 160,
        "rare": "it was given 2 tokens, and needs 32",
        "conv": 160,
    }
    assert quantized.head.weight is quantized.table.weight
    assert bits_of(quantized)["never.weight"] == bits_of(calibrated(model, None)[0])["never.weight"]
    assert error_share(model, quantized, lambda each: each(ids(4, 32, seed=1))) < 0.9


def test_torchs_transformer_whose_cross_attention_splits_its_weight():
    model = randomized(nn.Transformer(WIDTH, 4, 1, 1, WIDTH, batch_first=True)).eval()
    padding = torch.arange(24) >= torch.tensor([[24], [20], [24], [9]])

    def batch(seed):
        inputs = {"src": correlated(4, 24, WIDTH, seed=seed), "tgt": correlated(4, 16, WIDTH, seed=seed + 1)}
        return inputs | {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}

    quantized, layers = calibrated(model, [batch(0)])
    assert None not in tokens_of(layers).values()
    assert layers["decoder.layers.0.multihead_attn.in_proj_weight"].calibration_tokens == 96 + 64
    model.encoder.use_nested_tensor = False
    assert error_share(model, quantized, lambda each: each(**batch(2))) < 0.7


@pytest.mark.parametrize("name", slow_except("qwen3_moe", ["llama", "gpt2", "qwen3_moe", "gpt_oss"]))
def test_a_language_model_is_calibrated_and_saved(name, tmp_path):
    model = small_model(name, **{"n_embd" if name == "gpt2" else "hidden_size": WIDTH})
    quantized, layers = calibrated(model, [{"input_ids": ids(8, 32)}])
    assert {layer.uncalibrated for layer in layers.values()} <= {None, "it is only looked up"}
    assert error_share(model, quantized, lambda each: each(ids(4, 32, seed=1)).logits) < 0.9
    quantized.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), quantized)


@pytest.mark.parametrize("type", ["q4_0", "nvfp4"])
def test_each_expert_is_fitted_to_its_own_inputs_or_else_to_all(type):
    experts = small_model("qwen3_moe", hidden_size=WIDTH).model.layers[0].mlp.experts
    x = torch.cat([correlated(128, WIDTH), correlated(128, WIDTH).flip(1)])
    picks = (torch.arange(256) // 128)[:, None]
    stack = calibrated(experts, [(x, picks, torch.ones(256, 1))], type)[0].gate_up_proj.dequantize()
    plain = calibrated(experts, None, type)[0].gate_up_proj.dequantize()
    shares = [
        [float((part @ (ours - exact).T).norm() / (part @ (theirs - exact).T).norm()) < 0.6 for part in x.chunk(2)]
        for ours, theirs, exact in zip(stack, plain, experts.gate_up_proj, strict=True)
    ]
    assert shares == [[True, False], [False, True], [True, True], [True, True]]


@pytest.mark.slow
def test_a_diffusion_transformer(needs):
    needs("diffusers")
    model = randomized(diffusion_models.empty_model("flux-schnell").to_empty(device="cpu")).eval()
    batches = []
    model.register_forward_pre_hook(lambda _, args, kwargs: batches.append(kwargs), with_kwargs=True)
    diffusion_models.denoised(model)
    quantized, layers = calibrated(model, batches * 16)
    assert None not in tokens_of(layers).values()
    assert error_share(model, quantized, diffusion_models.denoised) < 0.5


# Padding


def padded(filler, length=24, lengths=(24, 5, 17, 9)):
    mask = torch.arange(length) < torch.tensor(lengths)[:, None]
    return ids(len(lengths), length).where(mask, filler), mask.long()


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_padding_changes_nothing(name):
    model = small_model(name, hidden_size=WIDTH, num_hidden_layers=1)
    first, layers = calibrated(model, [padded(0)])
    encoding = transformers.BatchEncoding(dict(zip(("input_ids", "attention_mask"), padded(1), strict=True)))
    assert bits_of(calibrated(model, [encoding])[0]) == bits_of(first)
    assert set(tokens_of(layers).values()) <= {None, 55, 2 * 55}


@pytest.mark.parametrize("has_own_mask", [False, True])
def test_an_encoder_and_a_decoder_have_their_own_padding(has_own_mask):
    sizes = {"d_model": WIDTH, "d_ff": WIDTH, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    model = randomized(transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)))
    batch = dict(zip(("input_ids", "attention_mask"), padded(0), strict=True)) | {"decoder_input_ids": ids(4, 24)}
    batch |= {"decoder_attention_mask": padded(0, lengths=(10, 10, 10, 10))[1]} if has_own_mask else {}
    tokens = tokens_of(calibrated(model, [batch])[1])
    of_encoder = ("encoder.", "EncDecAttention.k", "EncDecAttention.v")
    decoded = 40 if has_own_mask else 96
    assert tokens == {name: 55 if any(part in name for part in of_encoder) else decoded for name in tokens}


def test_padding_is_found_where_positions_come_first():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH)

        def forward(self, x, attention_mask):
            return self.layer(x.transpose(0, 1), src_key_padding_mask=attention_mask == 0)

    model, mask, x = randomized(Encoder()), padded(0)[1], correlated(4, 24, WIDTH)
    first, second = (calibrated(model, [(x.where(mask[..., None] == 1, filler), mask)])[0] for filler in (1, -7))
    assert bits_of(first) == bits_of(second)


# Batches


def test_every_form_of_the_same_batches_gives_the_same_bits():
    x, data = correlated(128, WIDTH), torch.utils.data

    def in_one_buffer():
        buffer = torch.empty(64, WIDTH)
        yield from (buffer.copy_(part) for part in x.split(64))

    expected = bits_of(calibrated(mlp(), list(x.split(64)))[0])
    for batches in (
        x.split(64),
        [(part,) for part in x.split(64)],
        [{"input": part} for part in x.split(64)],
        in_one_buffer(),
        data.DataLoader(x, 64),
        data.DataLoader(data.TensorDataset(x), 64),
        data.DataLoader(data.TensorDataset(x, torch.zeros(128)), 64),
    ):
        assert bits_of(calibrated(mlp(), batches)[0]) == expected
    for whole in (x, {"input": x}):
        assert bits_of(calibrated(mlp(), whole)[0]) == bits_of(calibrated(mlp(), [x])[0])


def test_bad_batches_are_refused_and_change_nothing():
    model, x = mlp(), correlated(64, WIDTH)
    before = copy.deepcopy(model)
    for batches, kind, message in (
        ([], ValueError, "calibration has no batches"),
        ("text.txt", TypeError, "calibration is a str"),
        (3, TypeError, "calibration is a int"),
        ([x, "Some text"], TypeError, "batch 1 of calibration is a str"),
        (x.numpy(), TypeError, "batch 0 of calibration is a ndarray"),
        ([(x, x)], TypeError, "too many positional arguments.*no labels"),
        ([{"pixels": x}], TypeError, "does not suit the model's forward"),
        ([[x, x, x]], TypeError, "a list of 3 items, and it is unclear"),
        ([x, x / 0], ValueError, "the inputs of 0.weight are not finite"),
        ([x[:, :5]], RuntimeError, "cannot be multiplied|same reduction dim"),
    ):
        with pytest.raises(kind, match=message):
            nybble_torch.quantize_(model, calibration=batches)
    with pytest.raises(ValueError, match="the method is 'fast'; calibration is a search"):
        nybble_torch.quantize_(model, method="fast", calibration=[x])
    with pytest.raises(TypeError, match="a list of 2 items"):  # The labels would pass for its attention_mask.
        nybble_torch.quantize_(small_model("gpt2", n_embd=WIDTH), calibration=[[ids(2, 8), ids(2, 8)]])
    with pytest.raises(ValueError, match="is lazy"):
        nybble_torch.quantize_(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LazyLinear(2)), calibration=[x])
    assert [type(each) for each in model.parameters()] == [nn.Parameter] * 4
    assert torch.equal(model(x), before(x))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_model_its_batches_and_the_random_state_are_left_as_they_were(is_interrupted):
    seen = []

    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.table, self.length = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(1)), 1

        def forward(self, x):
            seen.append((self.training, torch.is_grad_enabled()))
            self.calls += 1
            self.table, self.length = torch.zeros(len(x)), len(x)
            torch.rand(1), random.random(), np.random.rand()
            if is_interrupted and len(seen) == 2:
                raise KeyboardInterrupt
            return x.mul_(2)

    def state():
        modules = [(each.training, set(vars(each))) for each in model.modules()]
        buffers = [(id(buffer), buffer.tolist()) for buffer in model.buffers()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return modules, buffers, generators, model[0].length, x.tolist()

    model = nn.Sequential(Restless(), nn.BatchNorm1d(WIDTH), nn.Dropout().eval(), *mlp())
    x = correlated(64, WIDTH)
    before, weight = state(), model[3].weight
    with torch.enable_grad():
        if is_interrupted:
            with pytest.raises(KeyboardInterrupt):
                nybble_torch.quantize_(model, calibration=[x, x])
        else:
            nybble_torch.quantize_(model, calibration=[x, x])
    assert (state(), seen) == (before, [(False, False)] * 2)
    assert (model[3].weight is weight) == is_interrupted


def test_rwkv_is_saved_without_the_division_of_its_first_call(tmp_path):
    config = transformers.RwkvConfig(vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=2, rescale_every=1)
    model = randomized(transformers.RwkvForCausalLM(config)).eval()
    calibrated(model, [ids(8, 8)], "q8_0")[0].save_pretrained(tmp_path)
    assert relative_rms(output_of(load(tmp_path)).numpy(), output_of(model).numpy()) < 0.05


# Size


def test_one_pass_serves_any_depth_and_more_give_the_same_bits_on_a_small_disk(monkeypatch):
    model, passes = nn.Sequential(*(mlp() for _ in range(4))), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    expected = bits_of(calibrated(model, [correlated(256, WIDTH)])[0])
    assert len(passes) == 1
    monkeypatch.setattr(nybble_torch._calibration.module, "_room_bytes", lambda: 4 * 256 * WIDTH * 4)
    assert bits_of(calibrated(model, iter([correlated(256, WIDTH)]))[0]) == expected
    assert len(passes) == 1 + 3


def test_one_set_of_moments_exists_at_a_time_and_is_shared(monkeypatch):
    pieces, alive, counts = nybble_torch._calibration.pieces, [], []

    class Counted(pieces.Moments):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.append(1)
            counts.append(len(alive))

        def __del__(self):
            alive.pop()

    monkeypatch.setattr(pieces, "Moments", Counted)
    calibrated(small_model("llama", hidden_size=WIDTH), [ids(4, 32)])
    assert counts == [1] * (2 * 4 + 1)


def test_many_tokens_are_sampled_evenly(monkeypatch, tmp_path):
    samples = nybble_torch._calibration.samples
    monkeypatch.setattr(samples, "MOST_TOKENS", 2000)
    spool = nybble_torch._calibration.spool.Spool(tmp_path)
    store, sample = samples.Samples(spool, np.inf), samples.Sample()
    for part in torch.arange(20000.0)[:, None].split(500):
        sample = store.extended(sample, part)
    fitted, judged = (torch.cat(parts) for parts in zip(*store.read(sample, torch.device("cpu")), strict=True))
    spool.close()
    assert torch.cat([fitted, judged]).histc(4, 0, 20000).tolist() == pytest.approx([500] * 4, rel=0.15)
    assert (len(judged), bool(torch.isin(judged, fitted).any())) == (pytest.approx(256, rel=0.2), False)

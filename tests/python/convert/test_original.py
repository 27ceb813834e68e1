"""`original=`: finding a file's tensors in the model that it was converted from, and refusing any other model.

The files are written here, with changes that converters make. llama_cpp/test_originals.py has llama.cpp's own.
"""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import nybble as nb
from nybble._models.conversion.locate import open_source
from nybble._models.convert import Conversion
from originals import save_byte_tokenizer
from tiny_models import edit_json, edit_weights, logits, relative_rms, save_text, torch, transformers

SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.08}
LAYERS = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
LAYERS |= {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
KEYS = {"token_embd.weight": "model.embed_tokens.weight", "output.weight": "lm_head.weight"} | {
    f"blk.{block}.{name}.weight": f"model.layers.{block}.{layer}.weight"
    for block in range(2)
    for name, layer in LAYERS.items()
}
Q, K, V, UP, DOWN = (f"blk.1.{name}.weight" for name in ("attn_q", "attn_k", "attn_v", "ffn_up", "ffn_down"))
IDS = np.random.default_rng(0).integers(0, 259, 24).tolist()


def save_original(folder, kind="PhiForCausalLM", seed=0, **changes):
    torch.manual_seed(seed)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**SIZES | changes)).eval()
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("phi")


@pytest.fixture(scope="module")
def model(folder):
    return save_original(folder)


@pytest.fixture
def copied(model, folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def write(model, tmp_path):
    """Writes a model's matrices, after a function has changed them."""

    def write(
        change=lambda tensors: None, dtype=np.float32, architecture="not-invented-yet", model=model, keys=KEYS, more=()
    ):
        tensors = {name: model.state_dict()[key].numpy().copy() for name, key in keys.items()}
        change(tensors)
        stored = {name: np.ascontiguousarray(values.astype(dtype)) for name, values in tensors.items()}
        nb.save(tmp_path / "source.gguf", stored, metadata={"general.architecture": architecture} | dict(more))
        return tmp_path / "source.gguf"

    return write


def network_of(source, original):
    from nybble._models.calibration.matched.network import MatchedNetwork

    network = MatchedNetwork(open_source(source), original)
    network.prepare()
    return network


def logits_of(network):
    from nybble._models.calibration.original import run_original

    return list(run_original(network, torch.tensor([IDS])))[-1]


def shuffled(values, axis=0):
    return np.random.default_rng(1).permutation(values, axis)


def padded(tensors, rows):
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = np.pad(tensors[name], ((0, 32), (0, 0)))[:rows]


CHANGES = {
    "nothing": lambda t: None,
    "rows": lambda t: t.update({Q: shuffled(t[Q])}),
    "columns": lambda t: t.update({DOWN: shuffled(t[DOWN], 1) * 3}),
    "names": lambda t: t.update({Q: t[K], K: t[Q]}),
    "fused": lambda t: t.update({Q: np.concatenate([shuffled(t[Q]), t.pop(K), t.pop(V) / 7])}),
    "split": lambda t: t.update({"blk.1.ffn_gate.weight": t[UP][::2], UP: t[UP][1::2]}),
    "factors": lambda t: t.update({UP: t[UP] * np.repeat([0.3, 1, 5, 1], 64)[:, None]}),
    "scaled ends": lambda t: t.update({name: t[name] * 0.37 for name in ("token_embd.weight", "output.weight")}),
    "padded": lambda t: padded(t, 320),
    "trimmed": lambda t: padded(t, 260),
}


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-5), (np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_converter_changed_is_found_and_undone(model, folder, write, change, dtype, bound):
    network = network_of(write(CHANGES[change], dtype, "phi2"), folder)
    assert network.unmatched == []
    actual = logits_of(network)
    assert actual.shape[1] == network.tokens == (260 if change == "trimmed" else 288)
    assert relative_rms(actual, logits(model, IDS)[:, : network.tokens]) < bound


def test_rows_of_zeros_and_equal_rows_each_get_a_place(write, tmp_path):
    model = save_original(tmp_path / "pruned")
    with torch.no_grad():
        weight = model.get_parameter(KEYS[UP])
        weight[:40], weight[100:110] = 0, weight[99]
    model.save_pretrained(tmp_path / "pruned")
    network = network_of(write(lambda t: t.update({UP: shuffled(t[UP])}), model=model), tmp_path / "pruned")
    assert network.unmatched == []
    assert relative_rms(logits_of(network), logits(model, IDS)) < 1e-5


def test_names_decide_between_matrices_that_are_equal(write, tmp_path):
    model = save_original(tmp_path / "twins")
    model.get_parameter(KEYS[K]).data.copy_(model.get_parameter(KEYS[Q]).data)
    model.save_pretrained(tmp_path / "twins")
    source = write(architecture="phi2", model=model, keys=dict(reversed(KEYS.items())))
    assert {part.matrix.name: part.parameter for part in network_of(source, tmp_path / "twins").parts} == KEYS


def test_without_its_output_layer_a_model_gives_its_last_vectors(model, copied, write):
    edit_weights(copied, lambda weights: weights.pop("lm_head.weight"))
    network = network_of(write(), copied)
    assert (network.output, network.unmatched) == (None, ["output.weight"])
    with torch.no_grad():
        assert relative_rms(logits_of(network), model.model(torch.tensor([IDS]))[0][0]) < 1e-5


def test_an_encoder_needs_neither_its_checkpoints_head_nor_a_pooler(write, tmp_path):
    model = save_original(tmp_path / "encoder", "XLMRobertaForMaskedLM")
    keys = {"token_embd.weight": "roberta.embeddings.word_embeddings.weight"}
    for key, values in model.state_dict().items():
        if ".layer." in key and values.ndim == 2:
            keys[key.replace("roberta.encoder.layer", "blk")] = key
    source = write(architecture="bert", model=model, keys=keys, more={"bert.attention.causal": False})
    network = network_of(source, tmp_path / "encoder")
    assert (network.output, network.unmatched) == (None, [])
    with torch.no_grad():
        assert relative_rms(logits_of(network), model.roberta(torch.tensor([IDS]))[0][0]) < 1e-5


def test_experts_are_joined_as_transformers_does_and_read_one_at_a_time(write, tmp_path, monkeypatch):
    from nybble._models.calibration.matched.original import Parameters

    model = save_original(tmp_path / "moe", "OlmoeForCausalLM", num_experts=3, num_experts_per_tok=2, eos_token_id=2)
    keys = {name: key for name, key in KEYS.items() if key in model.state_dict()}
    keys |= {"blk.1.ffn_up_exps.weight": "model.layers.1.mlp.experts.gate_up_proj"}
    keys |= {f"blk.{n}.ffn_down_exps.weight": f"model.layers.{n}.mlp.experts.down_proj" for n in range(2)}
    source, read, wholes = write(model=model, keys=keys), Parameters.read, set()
    monkeypatch.setattr(Parameters, "read", lambda *args: (wholes.add(args[1:]), read(*args))[1])
    network = network_of(source, tmp_path / "moe")
    assert network.unmatched == []
    assert {which[1:] for which in wholes if ".experts." in which[0]} == {(0,), (1,), (2,)}
    assert relative_rms(logits_of(network), logits(model, IDS)) < 1e-5


def test_calibrating_and_choosing_formats_lose_less(nybble, model, folder, write, text, tmp_path):
    """The file has its own order of rows and of columns, and a factor, which the judge undoes by hand."""
    rows, columns = shuffled(np.arange(64)), shuffled(np.arange(256))
    source = write(lambda t: t.update({Q: t[Q][rows], DOWN: t[DOWN][:, columns] * 50}), np.float16)
    plain = nb.convert(source, tmp_path / "plain.gguf", "q4_0")
    options = ("--calibrate", text, "--tokens", 512, "--original", folder)
    for name, choice in (("calibrated", ("--type", "q4_0")), ("sized", ("--size", plain.output_bytes * 21 // 20))):
        status, _, notes = nybble("quantize", source, tmp_path / f"{name}.gguf", *choice, *options)
        assert (status, "no effect" in notes, "plain search" in notes) == (0, False, False)

    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(save_text(tmp_path / "other", 1).read_text())
    windows, errors = torch.tensor(ids[:512]).view(-1, 64), []
    for name in ("plain", "calibrated", "sized"):
        file = nb.load(tmp_path / f"{name}.gguf")
        decoded = {each: file[each] for each in KEYS}
        decoded = {each: nb.dequantize(t) if isinstance(t, nb.Tensor) else t for each, t in decoded.items()}
        decoded |= {Q: decoded[Q][np.argsort(rows)], DOWN: decoded[DOWN][:, np.argsort(columns)] / 50}
        weights = {KEYS[each]: torch.tensor(values).float() for each, values in decoded.items()}
        with torch.no_grad():
            errors.append(relative_rms(torch.func.functional_call(model, weights, windows)[0], model(windows)[0]))
    assert max(errors[1:]) < 0.85 * errors[0]


def with_strangers(tensors):
    """One matrix that is not the model's, and a layer that the model lacks, such as predicts a further token."""
    tensors[DOWN] = shuffled(tensors[DOWN].ravel()).reshape(64, 256)
    tensors["blk.2.ffn_down.weight"] = tensors[DOWN] * 2


def test_a_tensor_with_no_match_gets_the_plain_search_and_is_reported(model, folder, write, text, tmp_path):
    source, options = write(with_strangers), {"calibrate": text, "calibration_tokens": 256, "original": folder}
    assert relative_rms(logits_of(network_of(source, folder)), logits(model, IDS)) < 1e-5
    report = nb.convert(source, tmp_path / "out.gguf", "q4_0", **options)
    assert f"2 tensors had no match in the original, and got the plain search: {DOWN} and 1 like it" in report.notes
    for name in (DOWN, UP):
        is_plain = nb.load(report.path)[name].tobytes() == nb.quantize(nb.load(source)[name], "q4_0", "best").tobytes()
        assert is_plain == (name == DOWN)

    with pytest.raises(ValueError, match=rf"{DOWN} would be iq1_s.* no match in the original.*--override"):
        nb.convert(source, tmp_path / "low.gguf", "q4_0", overrides={"*ffn_down*": "iq1_s"}, **options)
    with pytest.raises(ValueError, match="smallest file") as refusal:
        nb.convert(source, tmp_path / "low.gguf", size=1000, **options)
    # That size is reached only if every matrix may go below 2.5 bits.
    least = int(re.search(r"model is (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(ValueError, match="smallest file"):
        nb.convert(source, tmp_path / "low.gguf", size=least, **options)


def tuned(name, rows=slice(None), by=0.01):
    def change(weights):
        values = weights[KEYS[name]]
        values[rows] += np.random.default_rng(0).normal(0, by * SIZES["initializer_range"], values[rows].shape)

    return lambda folder: edit_weights(folder, change)


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(changes))


WRONG = {
    "another model": (lambda f: save_original(f, seed=1), "not the model .* no table with the values of token_embd"),
    "a wider one": (lambda f: save_original(f, hidden_size=32), "its embedding is 32 wide, and token_embd.weight 64"),
    "one tuned matrix": (tuned(V), f"{V} is close to its model.layers.1.self_attn.v_proj.weight.*another fine-tune"),
    "a tuned matrix that is permuted": (tuned(Q), f"{Q} is close to"),
    "one tuned token": (tuned("token_embd.weight", 5, by=1), "token_embd.weight is close to"),
    "a tuned output layer": (tuned("output.weight"), "output.weight is close to"),
    "a missing norm": (
        lambda f: edit_weights(f, lambda weights: weights.pop("model.final_layernorm.bias")),
        "lacks the tensor model.final_layernorm.bias",
    ),
    "a factor for each row": (
        lambda f: edit_weights(f, lambda weights: weights[KEYS[V]].__imul__(np.linspace(1, 2, 64)[:, None])),
        f"{V} is close to",
    ),
    "another config": (configured(intermediate_size=128), r"has shape \[.*256.*config.json calls for"),
    "a bad config": (configured(hidden_act="none"), "transformers cannot build"),
    "endless layers": (configured(num_hidden_layers=10**9), "has 1000000000 layers"),
    "quantized": (configured(quantization_config={"quant_method": "gptq"}), "must have the float weights"),
    "no tokenizer": (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "weights must be safetensors"),
    "no folder": (shutil.rmtree, "neither a folder with a config.json nor a Hugging Face id"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_original_is_refused_by_name(copied, write, text, tmp_path, case):
    change, cause = WRONG[case]
    change(copied)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        nb.convert(write(CHANGES["rows"], np.float16), tmp_path / "out.gguf", calibrate=text, original=copied)
    assert not (tmp_path / "out.gguf").exists()


def test_a_file_that_cannot_be_matched_is_refused(folder, write, text, tmp_path):
    options = {"calibrate": text, "original": folder, "requantize": True}
    pruned = write(keys={name: key for name, key in KEYS.items() if not name.startswith("blk.1")})
    with pytest.raises(ValueError, match=r"no matrix of its model\.layers\.1 is among the file's blk\.1"):
        nb.convert(pruned, tmp_path / "out.gguf", **options)
    strangers = write(
        lambda t: t.update({name: shuffled(shuffled(t[name]), 1) for name in t if "ffn" in name or "_v" in name})
    )
    with pytest.raises(ValueError, match=r"most weights .* such as blk\.0\.attn_v\.weight, are not among"):
        nb.convert(strangers, tmp_path / "out.gguf", **options)
    quantized = nb.convert(write(), tmp_path / "q8.gguf", "q8_0").path
    with pytest.raises(ValueError, match="is q8_0, so its values cannot be found"):
        nb.convert(quantized, tmp_path / "out.gguf", "q4_0", **options)
    with pytest.raises(ValueError, match=r"'not-invented-yet'.* with --original"):
        nb.convert(write(), tmp_path / "out.gguf", calibrate=text)


def test_the_original_writes_the_text_for_auto(folder, write, tmp_path):
    path = nb.convert(
        write(), tmp_path / "out.gguf", "q4_0", calibrate="auto", calibration_tokens=256, original=folder
    ).path
    plain = nb.convert(write(), tmp_path / "plain.gguf", "q4_0").path
    assert nb.load(path)[UP].tobytes() != nb.load(plain)[UP].tobytes()


def test_a_repositorys_code_is_never_run(copied, write, tmp_path):
    (copied / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    configured(auto_map=classes, _attn_implementation="someone/kernel")(copied)
    edit_json(copied / "tokenizer_config.json", lambda own: own.update(auto_map={"AutoTokenizer": ["own.Own", None]}))
    assert network_of(write(), copied).unmatched == []
    configured(model_type="own")(copied)
    with pytest.raises(ValueError, match=r"model_type is 'own'.* never runs a repository's own code"):
        network_of(write(), copied)
    assert not (tmp_path / "ran").exists()


def remembering(layer, forward, x, **options):
    """The first block leaves a value in the model, for the second."""
    if layer.self_attn.layer_idx == 0:
        layer.self_attn.config.left = x
    return forward(layer, x + layer.self_attn.config.left, **options)


def sharing(layer, forward, x, shared, **options):
    """The same, through a mapping that the model gives to each block."""
    return forward(layer, x + shared.setdefault("first", x), **options)


def rescaling(layer, forward, x, **options):
    layer.mlp.fc2.weight.div_(2)
    return forward(layer, x, **options)


def repeating(layer, forward, x, again=True, **options):
    return layer(forward(layer, x, **options), again=False, **options) if again else x


def with_blocks(monkeypatch, change):
    kind = transformers.models.phi.modeling_phi.PhiDecoderLayer
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda layer, x, **options: change(layer, forward, x, **options))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (remembering, "its blocks pass on more than their results"),
        (rescaling, "it changes model.layers.0.mlp.fc2.weight as it runs"),
        (repeating, "it runs model.layers.0 more than once"),
    ],
)
def test_a_model_whose_blocks_are_no_chain_is_refused(folder, write, monkeypatch, change, cause):
    with_blocks(monkeypatch, change)
    with pytest.raises(ValueError, match=f"cannot be run a block at a time: {cause}"):
        network_of(write(), folder)


def test_blocks_may_share_values_through_a_mapping(model, folder, write, monkeypatch):
    kind = transformers.PhiModel
    forward, unshared = kind.forward, logits(model, IDS)
    monkeypatch.setattr(kind, "forward", lambda *args, **options: forward(*args, shared={}, **options))
    with_blocks(monkeypatch, sharing)
    assert relative_rms(logits_of(network_of(write(), folder)), logits(model, IDS)) < 1e-5
    assert relative_rms(unshared, logits(model, IDS)) > 0.1


def test_rwkv_runs_without_its_rescaling(write, tmp_path):
    sizes = {"attention_hidden_size": 64, "context_length": 64, "rescale_every": 1}
    model = save_original(tmp_path / "rwkv", "RwkvForCausalLM", **sizes)
    keys = {"token_embd.weight": "rwkv.embeddings.weight", "output.weight": "head.weight"}
    for key, values in model.state_dict().items():
        if ".blocks." in key and values.ndim == 2:
            keys[key.replace("rwkv.blocks", "blk").replace("attention.", "time_mix_")] = key
    model.rwkv._rescale_layers()  # llama.cpp's converter does the same to RWKV 6.
    network = network_of(write(model=model, keys=keys), tmp_path / "rwkv")
    assert network.unmatched == []
    assert relative_rms(logits_of(network), logits(model, IDS)) < 5e-3  # The norms' epsilon is not rescaled.


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_the_originals_tokenizer_keeps_text_as_text(copied, write, kind):
    from tokenizers import Tokenizer, models

    from nybble._models.calibration.encoding import Encoder

    texts = ["<unk>", "<s>", "</s>", *"<>/asthink"]
    if kind == "Unigram":  # Its model can give a special token by itself, as T5's does.
        tokenizer = Tokenizer(models.Unigram([(text, -1.0) for text in texts], 0))
    else:
        tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(texts[:3])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(copied / "tokenizer.json"))
    (copied / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}<think>")
    spelled = [texts.index(letter) for letter in "a</s><think>"]
    with Encoder(network_of(write(), copied).vocabulary) as encoder:
        assert encoder.text("a</s><think>é") == [*spelled, 0]
        chat = {"conversation": [{"role": "user", "content": "a</s><think>"}]}
        assert encoder.chat(chat) == [1, *spelled, len(texts)]


@pytest.mark.parametrize(
    ("kind", "files", "cause"),
    [
        ("BertTokenizer", {"vocab.txt": ""}, r"lacks its unk_token '\[UNK\]'"),
        ("GPT2Tokenizer", {"vocab.json": '{"a": 0, "aa": 1}', "merges.txt": "#version: 0.2\ra a\r"}, "has no merges"),
    ],
)
def test_a_list_of_tokens_or_merges_in_which_transformers_finds_none_is_refused(copied, write, kind, files, cause):
    (copied / "tokenizer.json").unlink()
    for name, content in (files | {"tokenizer_config.json": f'{{"tokenizer_class": "{kind}"}}'}).items():
        (copied / name).write_bytes(content.encode())
    with pytest.raises(ValueError, match=cause):
        network_of(write(), copied)


def test_saved_work_is_taken_up_only_with_the_same_original(copied, write, text, tmp_path):
    source, out = write(), tmp_path / "out.gguf"
    options = {"type": "q4_0", "calibrate": text, "calibration_tokens": 256, "original": copied}

    def stop(_, what):
        if what == "calibrating block 1":
            raise KeyboardInterrupt

    def resumed(change):
        with pytest.raises(KeyboardInterrupt):
            Conversion(source, out, **options).run(stop)
        change(copied)
        return "\n".join(nb.convert(source, out, **options).notes), out.read_bytes()

    whole = nb.convert(source, out, **options).path.read_bytes()
    notes, content = resumed(lambda _: None)
    assert ("resuming after 1 of 2 blocks" in notes, content) == (True, whole)
    assert "another original" in resumed(configured(layer_norm_eps=0.1))[0]


def test_the_original_may_be_on_the_hub(hub, folder, write, tmp_path):
    hub["someone/phi"], options = folder, {"size": "80KB", "calibration_tokens": 256, "dry_run": True}
    reports = [nb.convert(write(), tmp_path / "out.gguf", original=each, **options) for each in ("someone/phi", folder)]
    formats = [[tensor.format for tensor in report.tensors] for report in reports]
    assert formats[0] == formats[1]
    assert 70_000 < reports[0].output_bytes <= 80_000


def test_an_original_that_is_not_needed_gets_a_note(checkpoint, converted, folder, write, text, tmp_path):
    report = nb.convert(write(), tmp_path / "plain.gguf", "q8_0", original=folder)
    assert "original had no effect: the model is run only to calibrate or to fit a size" in report.notes
    for source in (checkpoint("llama"), converted("llama", "f16")):
        report = nb.convert(source, tmp_path / "out.gguf", calibrate=text, original=folder, dry_run=True)
        assert "original had no effect: nybble runs this model by itself" in report.notes


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_the_output_is_never_one_of_the_originals_files(copied, write, tmp_path, name):
    (link := tmp_path / "out.gguf").symlink_to(copied / name)
    before = link.read_bytes()
    with pytest.raises(ValueError, match=re.escape(name)):
        nb.convert(write(), link, original=copied, overwrite=True)
    assert (copied / name).read_bytes() == before

"""Each field that transformers reads from a config.json, changed in turn.

The converted model computes as the original does, past its context too, or is refused with the field's name. A change
that makes no difference to the original is not refused. The fields are found in transformers itself, so one that a new
version adds fails the test until it has a case here.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest

import nybble as nb
from families import FAMILIES
from tiny_models import (
    PROSE,
    auto_class,
    edit_json,
    logits,
    nybble_torch,
    original_model,
    relative_rms,
    save_small_model,
    torch,
    transformers,
)

SWEPT = [name for name, family in FAMILIES.items() if family.swept]
CONTEXT, WINDOW = 24, 10
GONE = object()
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0, "layer_types": GONE}


@dataclasses.dataclass
class Case:
    value: object
    beside: dict = dataclasses.field(default_factory=dict)
    """Other fields that this one needs to have an effect."""
    rebuilt: bool = False
    """Whether the weights are made anew, to fit."""


def size(value, **beside):
    """Three cases for a size: changed with weights to fit, changed with the old weights, and left to its default."""
    return [Case(value, beside, rebuilt=True), value, GONE]


# fmt: off
CASES = {
    # Sizes.
    "vocab_size": size(672), "hidden_size": size(64), "n_embd": size(64), "intermediate_size": size(64),
    "n_inner": size(64), "num_hidden_layers": [*size(3, layer_types=None), Case(1, {"layer_types": GONE})],
    "n_layer": [*size(3), 1], "num_attention_heads": size(2), "n_head": size(2),
    "num_key_value_heads": [*size(4), None], "head_dim": size(16), "max_position_embeddings": size(16),
    "n_positions": size(16), "tie_word_embeddings": [*size(True), *size(False)],
    "attention_bias": size(True), "mlp_bias": size(True),
    "add_cross_attention": size(True, is_decoder=True), "type_vocab_size": size(3),
    # Experts.
    "num_experts": size(4), "num_local_experts": size(4), "moe_intermediate_size": size(64),
    "num_experts_per_tok": [1, 3], "norm_topk_prob": [False, GONE], "decoder_sparse_step": size(2),
    "mlp_only_layers": [*size([0]), [7], None],
    "n_routed_experts": size(6), "n_shared_experts": [*size(1), Case(0, rebuilt=True)], "n_group": [1, 2, 5, 6, GONE],
    "topk_group": [1, 3, 4, GONE], "first_k_dense_replace": [*size(0), Case(2, rebuilt=True)],
    "routed_scaling_factor": [3.0, GONE], "shared_expert_intermediate_size": size(32),
    "swiglu_alpha": [1.0, GONE], "swiglu_limit": [0.5, GONE],
    "num_mtp_layers": [0, 2], "num_nextn_predict_layers": [0, 2],
    # Latent and linear attention.
    "q_lora_rank": [*size(32), Case(None, rebuilt=True)], "kv_lora_rank": size(32), "qk_rope_head_dim": size(4),
    "qk_nope_head_dim": size(16), "v_head_dim": size(8), "qk_head_dim": [4], "rope_interleave": [False, None, GONE],
    "linear_conv_kernel_dim": size(2), "linear_num_key_heads": size(4), "linear_num_value_heads": size(2),
    "linear_key_head_dim": [*size(16), Case(16, {"linear_value_head_dim": 16}, rebuilt=True)],
    "linear_value_head_dim": size(16), "use_qk_norm": size(False),
    "full_attention_interval": [3, Case(2, {"layer_types": GONE}), Case(3, {"layer_types": GONE})],
    # Arithmetic.
    "hidden_act": ["swish", "gelu", "relu", GONE], "rms_norm_eps": [0.1, GONE], "layer_norm_epsilon": [0.1, GONE],
    "activation_function": ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate", "gelu", "relu"],
    "scale_attn_weights": [False], "scale_attn_by_inverse_layer_idx": [True],
    "hidden_activation": ["gelu_new", "gelu", "silu", GONE], "layer_norm_eps": [0.1, GONE],
    "query_pre_attn_scalar": [32, GONE], "final_logit_softcapping": [1.0, None, GONE],
    "attn_logit_softcapping": [0.5, None, GONE], "embedding_multiplier": [5, GONE], "logits_scaling": [8, GONE],
    "attention_multiplier": [0.5, GONE], "residual_multiplier": [0.25, GONE],
    # Attention.
    "use_bidirectional_attention": [True, False], "is_decoder": [True],
    "sliding_window_pattern": [1, *(Case(period, {"layer_types": GONE}) for period in (1, 2, 3, GONE))],
    "is_causal": [False, True, None, Case(False, WINDOWED)],
    "sliding_window": [WINDOW, None, Case(WINDOW // 2, WINDOWED), Case(CONTEXT + 4, WINDOWED), Case(GONE, WINDOWED)],
    "use_sliding_window": [True, Case(False, WINDOWED)],
    "max_window_layers": [0, Case(1, WINDOWED), Case(2, WINDOWED), Case(GONE, WINDOWED)],
    "layer_types": [  # A model with more layers repeats the list.
        [FULL, FULL], None, *(Case(types, WINDOWED) for types in ([SLIDING, FULL], [SLIDING] * 2, [FULL] * 2)),
    ],
    "attention_chunk_size": [WINDOW, Case(WINDOW // 2, WINDOWED)],
    "kv_sharing_modes": [["full", "reuse"], ["full", "full"]],
    # Rope, as transformers 4 wrote it. ROPE_CASES has the rest.
    "rope_parameters": [GONE, None], "rope_theta": [50.0, Case(50.0, {"rope_parameters": GONE})],
    "rope_scaling": [None, {"type": "linear", "factor": 2.0}, {"rope_type": "dynamic", "factor": 2.0}],
    "partial_rotary_factor": [0.5, Case(0.5, {"rope_parameters": GONE})],
    "rope_local_base_freq": [50.0, Case(50.0, {"rope_parameters": GONE})],
    "no_rope_layers": [[1, 0, 1, 0], [1, 1, 1, 0, 1], None],
    "no_rope_layer_interval": [2, Case(2, {"no_rope_layers": GONE})],
    "original_max_position_embeddings": [8, Case(8, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}})],
    # What is loaded.
    "model_type": ["llama", "mistral"], "transformers_weights": ["model.safetensors", "other.safetensors"],
    "configuration_files": [["config.4.0.0.json"]], "quantization_config": [None, {"quant_method": "gptq", "bits": 4}],
    "per_layer_config": [{}, {"1": {"rms_norm_eps": 0.1, "layer_norm_epsilon": 0.1}}],
}
# Some of transformers' implementations of attention heed these, though the default one does not. They are refused.
DEPENDS_ON_THE_KERNEL = {("gemma2", "use_bidirectional_attention")}
# These matter to training, to other heads, to speed or to the form of the result. Tokens have tests of their own.
INERT = {
    "architectures": ["Other"], "auto_map": {"AutoModel": "own.Own"}, "transformers_version": "4.0.0",
    "name_or_path": "a/b", "dtype": "float32", "torch_dtype": "float32", "use_cache": False, "return_dict": True,
    "output_hidden_states": True, "output_attentions": True, "output_router_logits": True,
    "attn_implementation": "eager", "experts_implementation": "eager", "reorder_and_upcast_attn": True,
    "chunk_size_feed_forward": 2, "pretraining_tp": 2, "gradient_checkpointing": True, "initializer_range": 0.5,
    "attention_dropout": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5, "resid_pdrop": 0.5, "router_aux_loss_coef": 0.5,
    "id2label": {"0": "a"}, "label2id": {"a": 0}, "num_labels": 3, "problem_type": "regression",
    "summary_type": "mean", "summary_use_proj": False, "summary_activation": "tanh", "summary_proj_to_labels": False,
    "summary_first_dropout": 0.5, "bos_token_id": 3, "eos_token_id": 3, "pad_token_id": 3, "sep_token_id": 3,
    "router_jitter_noise": 0.5, "hidden_dropout_prob": 0.5, "attention_probs_dropout_prob": 0.5,
    "classifier_dropout": 0.5, "scoring_func": "softmax", "number_of_conv_states": 2,
    "output_cross_attentions": True, "num_heads": 2, "vision_aspect_ratio": "a", "vision_feature_layer": 1,
    "vision_feature_select_strategy": "full", "n_ctx": 8,
    # With a real value, these ask for parts that the families lack.
    "is_encoder_decoder": False, "decoder": None, "generator": None, "text_config": None, "text_encoder": None,
    "fusion_config": {}, "distributed_config": None, "mtp_layer_types": [FULL], "mlp_layer_types": None,
    "vision_config": None,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {**_YARN, "rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
_LINEAR, _DYNAMIC = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "dynamic", "factor": 2.0}
ROPE_CASES = {
    "rope_type": [
        *(Case(rope["rope_type"], {**rope, "rope_type": "default"}) for rope in (_YARN, _LLAMA3, _LONG, _DYNAMIC)),
        *(Case(kind, {"factor": 2.0}) for kind in ("linear", "proportional")),
    ],
    "rope_theta": [50.0, GONE, Case(50.0, _YARN), Case(50.0, _DYNAMIC)],
    "factor": [3.0, Case(0.5, _LINEAR), Case(3.0, _DYNAMIC), Case(0.5, _YARN), Case(None, _YARN), Case(8.0, _LLAMA3)],
    "partial_rotary_factor": [0.5, Case(0.5, {"rope_type": "proportional"}), Case(0.5, _LINEAR)],
    "original_max_position_embeddings": [Case(16, _YARN), Case(GONE, _YARN), Case(16, _LLAMA3)],
    "attention_factor": [1.5, Case(1.5, _YARN), Case(None, _YARN)],
    "beta_fast": [Case(2.0, _YARN), Case(31.0, _YARN)], "beta_slow": [Case(16.0, _YARN), Case(1.1, _YARN)],
    "truncate": [Case(False, _YARN), Case(None, _YARN), Case(True, _YARN)],
    "mscale": [Case(2.0, _YARN), Case(2.0, {**_YARN, "mscale_all_dim": 0.5})], "mscale_all_dim": [Case(2.0, _YARN)],
    "low_freq_factor": [Case(0.25, _LLAMA3)], "high_freq_factor": [Case(16.0, _LLAMA3)],
    "short_factor": [[2.0] * 4], "long_factor": [[2.0] * 4], "mrope_section": [[1, 1, 2]],
}
_HALF = {**_LONG, "partial_rotary_factor": 0.5, "short_factor": [1.5, 2], "long_factor": [3.0, 5]}
_SCALINGS = {"rope_type": [Case("linear", {"factor": 2.0})], "attention_factor": [Case(1.5, _YARN)]}
# For the families that read their rope in a way of their own, or that llama.cpp rotates with code of their own.
OWN_ROPE_CASES = {
    **dict.fromkeys(("gemma2", "glm4", "glm4moe", "granite", "olmo2", "qwen3next", "smollm3"), _SCALINGS),
    "gpt-oss": {**_SCALINGS, "beta_fast": [0.5], "factor": [2.0], "rope_theta": [50.0]},
    "phi3": {
        "rope_type": [Case(kind, {**_LONG, "factor": GONE}) for kind in ("longrope", "su", "yarn", "linear")],
        "factor": [Case(0.5, _LONG), Case(8.0, _HALF)], "attention_factor": [1.5, Case(1.5, _LONG)],
        "partial_rotary_factor": [0.5, 0.8], "short_factor": [Case([2.0] * 3, _LONG)], "rope_theta": [50.0, GONE],
    },
    "deepseek2": {
        "mscale": [2.0, GONE], "mscale_all_dim": [1.0, GONE], "attention_factor": [1.5], "factor": [1.0, 0.5],
        "rope_type": ["default", "linear"],
    },
    "qwen35": {"mrope_section": [[2, 1, 1], [1, 1, 2], [4, 0, 0]], "partial_rotary_factor": [0.5, 0.3], **_SCALINGS},
    "gemma3": {
        FULL: [GONE, _LINEAR, _YARN, {"rope_theta": 50.0}], SLIDING: [GONE, _LINEAR, {"rope_theta": 50.0}],
    },
    "ministral3": {
        "llama_4_scaling_beta": [0.0, 1.0], "mscale": [2.0, GONE], "mscale_all_dim": [0.5, GONE],
        "attention_factor": [1.5], "original_max_position_embeddings": [4], "beta_fast": [0.25], "factor": [2.0],
    },
}
# fmt: on


def behaviour(model):
    """Logits within the context and past it, in a padded batch, and while generating with a cache."""
    ids = torch.randint(600, (2, CONTEXT + 12), generator=torch.Generator().manual_seed(0))
    if model.config.model_type in ("gpt2", "bert"):  # Their tables of positions end with the context.
        ids = ids[:, : model.config.max_position_embeddings]
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    options = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None, "use_cache": True, "max_new_tokens": 3}
    with torch.no_grad():
        parts = [_result(model(ids[:1, :12])), _result(model(ids, attention_mask=mask))[:, 3:]]
        for length in (WINDOW - 1, ids.shape[1] - 3) if model.can_generate() else ():
            prompt = {"input_ids": ids[:1, :length], "attention_mask": mask[:1, :length]}
            parts += model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True).logits
    return torch.cat([part.flatten() for part in parts]).numpy()


def _result(output):
    return output.logits if "logits" in output else output.last_hidden_state


def same(first, second):
    return first.shape == second.shape and relative_rms(first, second) < 1e-5


def load_original(folder):
    """The model, and whether it used the checkpoint's weights, all of them and no others."""
    model, loading = original_model(folder, output_loading_info=True)
    return model, not loading["missing_keys"] and not loading["unexpected_keys"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return functools.cache(lambda family: save_small_model(tmp_path_factory.mktemp(family), family, CONTEXT))


@pytest.fixture(scope="module")
def fields_read(small):
    @functools.cache
    def find(family):
        """The fields that the config's class declares, that its code looks up, and that using the model asks for."""
        base, asked = transformers.PreTrainedConfig, set()
        get = base.__getattribute__
        with mock.patch.object(base, "__getattribute__", lambda self, name: asked.add(name) or get(self, name)):
            behaviour(model := load_original(small(family))[0])
        kind = type(model.config)
        asked = {name for name in asked if not hasattr(kind, name) and not name.startswith("_")}
        readers = (base.__post_init__, base.convert_rope_params_to_dict, base.get_config_dict)
        code = "".join(map(inspect.getsource, (*readers, transformers.AutoConfig.from_pretrained)))
        named = re.findall(r'(?:kwargs\.pop\(|config_dict\[)"([a-z]\w+)"', code)
        arguments = {"trust_remote_code", "code_revision", "output_loading_info"}  # from_pretrained takes these.
        # The generation config has tests of its own.
        others = (arguments | set(transformers.GenerationConfig().to_dict())) - {*CASES, *INERT}
        declared = [field.name for field in dataclasses.fields(kind)]
        return {*declared, *kind.attribute_map, *kind.attribute_map.values(), *asked, *named} - others

    return find


@pytest.mark.parametrize("family", SWEPT)
def test_every_field_has_a_case(fields_read, family):
    assert {"vocab_size", "is_causal", "transformers_weights"} <= fields_read(family)
    assert "rope_scaling" in fields_read(family)
    assert sorted(fields_read(family) - {*CASES, *INERT}) == []


def test_every_rope_parameter_and_type_has_a_case():
    rope = transformers.modeling_rope_utils
    assert set(rope.RopeParameters.__annotations__) <= set(ROPE_CASES)
    assert set(rope.ROPE_INIT_FUNCTIONS) <= {case.value for case in ROPE_CASES["rope_type"]}


class Trial:
    """One family's checkpoint, whose config is changed in place."""

    def __init__(self, family, source, folder, llama_cpp):
        self._family, self._llama_cpp = family, llama_cpp
        self._folder = shutil.copytree(source, folder / "model")
        self._config = json.loads((source / "config.json").read_text())
        other = save_small_model(folder / "other", family, CONTEXT, seed=1)
        shutil.copy(other / "model.safetensors", self._folder / "other.safetensors")
        other_config = self._config | dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"), 0.1)
        (self._folder / "config.4.0.0.json").write_text(json.dumps(other_config))
        self._converted = {}

    def rope(self, changes):
        return {"rope_parameters": _changed(self._config["rope_parameters"], changes)}

    def fault(self, field, changes, before, rebuilt=False):
        """What is wrong with converting after `changes`, if anything. `before` leaves only this field out."""
        folder = self._folder
        if isinstance(types := changes.get("layer_types"), list):
            changes = changes | {"layer_types": types * (self._config.get("num_hidden_layers", 2) // len(types))}
        if rebuilt:
            folder = save_small_model(folder.with_name("rebuilt"), self._family, CONTEXT, **changes)
        original, expected = self._original(folder, None if rebuilt else changes)
        try:
            path = nb.convert(folder, folder.with_name("out.gguf"), "f32", overwrite=True).path
        except ValueError as error:
            # Another type reads the other fields by its own rules, and names the one that it refuses.
            if field == "model_type" or (self._family, field) in DEPENDS_ON_THE_KERNEL:
                return None
            if original and not re.search(rf"\b{field}\b", str(error)):
                return f"the refusal does not name it: {error}"
            _, unchanged = self._original(self._folder, before)
            if expected is not None and unchanged is not None and same(expected, unchanged):
                return f"it changes nothing, and is refused: {error}"
            return None
        if expected is None:
            return "it is converted, though transformers leaves out weights or makes some up" if original else None
        return self._difference(path, original, expected)

    def _original(self, folder, changes):
        """The model if transformers runs it, and its behaviour if that is from just the checkpoint's weights."""
        if changes is not None:
            (folder / "config.json").write_text(json.dumps(config := _changed(self._config, changes)))
            if (GONE in changes.values() or "model_type" in changes) and _is_large(config):
                return None, None
        try:
            model, is_whole = load_original(folder)
            result = behaviour(model)
        except Exception:
            return None, None
        return model, result if is_whole else None

    def _difference(self, path, original, expected):
        file = nb.load(path)
        keys = {key: value for key, value in file.metadata.items() if not re.match("tokenizer|general|.*finger", key)}
        content = repr(keys), b"".join(tensor.tobytes() for tensor in file.values())
        if content not in self._converted:
            self._converted[content] = behaviour(nybble_torch.from_pretrained(path))
            context = file.metadata[f"{file.metadata['general.architecture']}.context_length"]
            tokenizer = nybble_torch.load_tokenizer(path)
            prompt = next(PROSE[:end] for end in range(99, 0, -1) if len(tokenizer.encode(PROSE[:end])) <= context)
            ids, theirs = self._llama_cpp.last_logits(path, prompt)
            logits(original, [0])  # Dynamic rope keeps the scaling of a long sequence until it sees a short one.
            if (error := relative_rms(theirs, logits(original, ids)[-1])) > FAMILIES[self._family].tolerance:
                return f"llama.cpp's logits are off by {error:.1e}"
        return None if same(self._converted[content], expected) else "it is converted to another model"


def _is_large(config):
    """A missing size stands for that of a model with billions of weights, which transformers would make up."""
    with torch.device("meta"), contextlib.suppress(Exception):
        empty = auto_class(config := transformers.AutoConfig.for_model(**config)).from_config(config)
        return empty.num_parameters() > 10**6
    return False


def _changed(values, changes):
    return {key: value for key, value in (values | changes).items() if value is not GONE}


def _cases(table, fields):
    for field in sorted(fields & set(table)):
        yield from ((field, case if isinstance(case, Case) else Case(case)) for case in table[field])


@pytest.fixture
def trial(small, tmp_path, llama_cpp, family):
    return Trial(family, small(family), tmp_path, llama_cpp)


@pytest.mark.slow
@pytest.mark.parametrize("family", SWEPT)
def test_each_field_is_kept_or_refused_by_name(trial, fields_read, family):
    faults = [
        f"{field} = {case}: {fault}"
        for field, case in _cases(CASES, fields_read(family) | {"attention_bias", "mlp_bias"})
        if (fault := trial.fault(field, case.beside | {field: case.value}, case.beside, case.rebuilt))
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.slow
@pytest.mark.parametrize("family", SWEPT)
def test_the_inert_fields_change_nothing(small, fields_read, tmp_path, family):
    folder = shutil.copytree(small(family), tmp_path / "model")
    expected = behaviour(original_model(folder))
    edit_json(folder / "config.json", {field: INERT[field] for field in sorted(fields_read(family) & set(INERT))})
    assert same(behaviour(original_model(folder)), expected)
    assert same(behaviour(nybble_torch.from_pretrained(nb.convert(folder, folder / "out.gguf", "f32").path)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", *OWN_ROPE_CASES])  # The others share their code with these.
def test_each_rope_parameter_is_kept_or_refused_by_name(trial, family):
    faults, table = [], OWN_ROPE_CASES.get(family, ROPE_CASES)
    for field, case in _cases(table, set(table)):
        name = f"(?:{field}|rope_type)" if case.beside.get("rope_type") == "llama3" else field  # Qwen cannot have it.
        if fault := trial.fault(name, trial.rope(case.beside | {field: case.value}), trial.rope(case.beside)):
            faults.append(f"{field} = {case}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"is_causal": False}) for family in ("llama", "gpt2")),
        *((family, WINDOWED) for family in ("mistral", "qwen2", "qwen3moe")),
        *((family, WINDOWED | {"layer_types": [FULL, SLIDING]}) for family in ("mistral", "qwen3")),
        ("mistral", WINDOWED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_these_are_kept_and_not_refused(small, tmp_path, family, changes):
    folder = shutil.copytree(small(family), tmp_path / "model")
    plain = behaviour(load_original(folder)[0])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(_changed(config, changes)))
    expected = behaviour(load_original(folder)[0])
    assert relative_rms(expected, plain) > 0.01
    # Through a float file, which must pass its keys on.
    path = nb.convert(nb.convert(folder, tmp_path / "first.gguf", "f32").path, tmp_path / "second.gguf", "f32").path
    np.testing.assert_allclose(behaviour(nybble_torch.from_pretrained(path)), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_compare_runs_an_original_that_is_not_causal(nybble, text, tmp_path, family):
    """It runs the original layer by layer, as calibration does, and the file as `from_pretrained` loads it."""
    folder = save_small_model(tmp_path / "model", family, 64)
    causal = nb.convert(folder, tmp_path / "causal.gguf", "f32").path
    edit_json(folder / "config.json", {"is_causal": False})
    for path, is_same in ((nb.convert(folder, tmp_path / "out.gguf", "f32").path, True), (causal, False)):
        result = json.loads(nybble("compare", folder, path, "--text", text, "--tokens", 64, "--json")[1])
        assert (result["text"]["kl_divergence"]["value"] < 1e-6) == is_same

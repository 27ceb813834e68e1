"""A sentence-transformers model gives its own vectors in llama.cpp, or is refused by name."""

import json
import re
import shutil

import numpy as np
import pytest

import nybble as nb
from tiny_models import PROSE, edit_json, nybble_torch, relative_rms, save_small_model, tokenizers, torch, transformers

TEXTS = [PROSE[:90], "Hello world"]
POOLING = "1_Pooling/config.json"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def library(needs):
    return needs("sentence_transformers")


@pytest.fixture
def saved(library, tmp_path):
    """Saves a model as sentence-transformers does, which is without its output layer."""

    def save(name, mode, normalizes=True, **config):
        modules = library.sentence_transformer.modules
        base = save_small_model(tmp_path / "base", name, 128, **config)
        edit_json(base / "tokenizer_config.json", {} if name == "bert" else {"pad_token": "</s>"})
        parts = [modules.Transformer(str(base)), modules.Pooling(32, mode), modules.Dropout(), modules.Normalize()]
        model = library.SentenceTransformer(modules=parts[: 3 + normalizes], device="cpu")
        model.save(str(folder := tmp_path / "model"), create_model_card=False)
        return folder

    return save


@pytest.mark.parametrize(
    ("name", "mode", "normalizes", "config"),
    [
        ("qwen3", "lasttoken", True, {}),
        ("llama", "mean", False, {"is_causal": False}),
        ("qwen2", "cls", True, {"is_causal": False}),
        ("gpt2", "mean_sqrt_len_tokens", True, {}),
    ],
)
def test_llama_server_gives_the_models_vectors(library, saved, llama_cpp, tmp_path, name, mode, normalizes, config):
    folder = saved(name, mode, normalizes, **config)
    model = library.SentenceTransformer(str(folder), device="cpu")
    report = nb.convert(folder, tmp_path / "out.gguf", "f32")
    assert any("embd_normalize" in note for note in report.notes) != normalizes
    actual = llama_cpp.embed(report.path, TEXTS, **({} if normalizes else {"embd_normalize": -1}))
    assert relative_rms(actual, [model.encode(text) for text in TEXTS]) < 2e-3

    ids = nybble_torch.load_tokenizer(report.path).encode(TEXTS[0])
    with torch.no_grad():
        states = nybble_torch.from_pretrained(report.path).base_model(torch.tensor([ids])).last_hidden_state[0]
    assert relative_rms(states, model.encode(TEXTS[0], output_value="token_embeddings")) < 1e-5


def test_the_last_token_may_be_one_that_is_appended_and_is_not_the_end_token(library, saved, llama_cpp, tmp_path):
    """As in Qwen3-Embedding, whose tokenizer appends its padding token."""
    folder = saved("qwen3", "lasttoken")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    token = next(token for token in tokenizer.get_added_vocab() if token != tokenizer.eos_token)
    appended = [(token, tokenizer.convert_tokens_to_ids(token))]
    definition = tokenizer.backend_tokenizer
    definition.post_processor = tokenizers.processors.TemplateProcessing(f"$A {token}", special_tokens=appended)
    definition.save(str(folder / "tokenizer.json"))
    model = library.SentenceTransformer(str(folder), device="cpu")
    assert model.tokenizer.encode(TEXTS[0])[-1] == appended[0][1]
    actual = llama_cpp.embed(nb.convert(folder, tmp_path / "out.gguf", "f32").path, TEXTS)
    assert relative_rms(actual, [model.encode(text) for text in TEXTS]) < 2e-3


def test_each_mode_in_either_spelling(library, saved, tmp_path):
    folder = saved("llama", "mean", normalizes=False)
    pooling = library.sentence_transformer.modules.pooling
    assert set(pooling._LEGACY_POOLING_MODE_KWARGS.values()) == set(pooling.Pooling.POOLING_MODES)
    for switch, mode in pooling._LEGACY_POOLING_MODE_KWARGS.items():
        older = dict.fromkeys(pooling._LEGACY_POOLING_MODE_KWARGS, False) | {switch: True}
        for key, config in (("pooling_mode", {"pooling_mode": mode}), (switch, older)):
            (folder / POOLING).write_text(json.dumps(config))
            if expected := {"mean": 1, "cls": 2, "lasttoken": 3}.get(mode):  # llama.h numbers the modes so.
                path = nb.convert(folder, tmp_path / "out.gguf", "f32", overwrite=True).path
                assert nb.load(path).metadata["llama.pooling_type"] == expected
            else:
                with pytest.raises(ValueError, match=rf"{mode} \({key}\)"):
                    nb.convert(folder, tmp_path / "out.gguf")


def test_every_other_module_is_refused_by_name(library, saved, tmp_path):
    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}

    folder = saved("llama", "mean")
    kinds = descendants(library.sentence_transformer.modules.Module)
    names = {f"{kind.__module__}.{kind.__name__}" for kind in kinds if kind.__name__ not in ("Dropout", "Normalize")}
    assert any(name.endswith(".Dense") for name in names)
    modules = json.loads((folder / "modules.json").read_text())
    for name in (*names, "own.Normalize"):
        (folder / "modules.json").write_text(json.dumps([*modules[:2], {"path": "2", "type": name}]))
        with pytest.raises(ValueError, match=rf"modules.json: type is .*{name.rpartition('.')[2]}"):
            nb.convert(folder, tmp_path / "out.gguf")


def test_settings_that_llama_cpp_lacks_are_refused_by_name(saved, tmp_path):
    source = saved("llama", "mean")
    edit_json(source / MODEL, {"prompts": {"query": "Find: ", "none": ""}, "default_prompt_name": "none"})
    edit_json(source / TRANSFORMER, {"max_seq_length": 64, "do_lower_case": False})
    assert "cuts a text after 64 tokens" in " ".join(nb.convert(source, tmp_path / "plain.gguf").notes)
    for file, change, name in (
        (POOLING, {"pooling_mode": ["mean", "cls"]}, "mean and cls"),
        (POOLING, {"include_prompt": False}, "include_prompt"),
        (MODEL, {"default_prompt_name": "query"}, "default_prompt_name"),
        (MODEL, {"truncate_dim": 16}, "truncate_dim"),
        (TRANSFORMER, {"do_lower_case": True}, "do_lower_case"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"modality_config": {"message": {"method": "forward"}}}, "message"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "is_causal"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "processing_kwargs"),
        ("modules.json", lambda modules: modules[1].update(path="../base"), "path"),
        ("modules.json", list.clear, "list of modules"),
    ):
        edit_json((folder := shutil.copytree(source, tmp_path / name)) / file, change)
        with pytest.raises(ValueError, match=f"{re.escape(file)}.*{name}"):
            nb.convert(folder, tmp_path / "out.gguf")


def test_do_lower_case_is_no_obstacle_if_the_tokenizer_is_uncased(library, saved, llama_cpp, tmp_path):
    """The BGE models are published so."""
    edit_json((folder := saved("bert", "cls")) / TRANSFORMER, {"do_lower_case": True})
    expected = library.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert relative_rms(llama_cpp.embed(nb.convert(folder, tmp_path / "out.gguf", "f32").path, TEXTS), expected) < 2e-3
    edit_json(folder / "tokenizer_config.json", {"do_lower_case": False})
    with pytest.raises(ValueError, match=f"{TRANSFORMER}: do_lower_case"):
        nb.convert(folder, tmp_path / "cased.gguf")


def test_the_file_that_llama_cpps_converter_reads_without_modules(tmp_path):
    folder = save_small_model(tmp_path / "model", "qwen3", 64)
    (path := folder / "embedding_config.json").write_text('{"pooling": "last_token"}')
    assert nb.load(nb.convert(folder, tmp_path / "out.gguf").path).metadata["qwen3.pooling_type"] == 3
    path.write_text('{"pooling": "max"}')
    with pytest.raises(ValueError, match=r"embedding_config\.json: pooling is 'max'"):
        nb.convert(folder, tmp_path / "other.gguf")


def test_it_comes_from_the_hub_too(saved, hub, tmp_path):
    hub["someone/embedder"] = saved("qwen3", "lasttoken")
    metadata = nb.load(nb.convert("someone/embedder", tmp_path / "out.gguf").path).metadata
    assert (metadata["qwen3.pooling_type"], metadata["qwen3.pooling_type"].dtype) == (3, np.uint32)

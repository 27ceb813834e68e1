"""`--calibrate auto`: the model writes the text on which it is calibrated."""

from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

import nybble as nb
from drawing import share_drawn_as_by
from families import FAMILIES
from marks import slow_except
from nybble._models.conversion.locate import open_source
from nybble._models.convert import Conversion
from tiny_models import (
    CHAT_TEMPLATE,
    VOCABULARY,
    divergence,
    edit_json,
    edit_weights,
    original_model,
    original_tokenizer,
    save_small_model,
    torch,
    transformers,
)

CONTEXT = 64


@pytest.fixture
def small(tiny_models, tmp_path, monkeypatch):
    """A model's folder. The working folder is an empty one, for the outputs."""
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    return save_small_model(tmp_path / "model", "llama", CONTEXT, num_hidden_layers=1)


def own_text(folder, tokens=512):
    from nybble._models.calibration.family import FamilyNetwork
    from nybble._models.calibration.own_text import OwnText

    return OwnText(source := open_source(folder), FamilyNetwork(source), 256, tokens, Path())


def written(folder, *arguments):
    *_, windows = own_text(folder, *arguments).write()
    return windows


def copy_of(folder, tmp_path):
    from nybble._models.calibration.own_text.copies import MappedCopy

    def make():
        yield (yield from MappedCopy(open_source(folder), tmp_path).make(1))

    return list(make())[-1]


@pytest.mark.parametrize("name", slow_except("qwen3next", [name for name in FAMILIES if name != "bert"]))
def test_each_token_is_drawn_from_the_originals_prediction(checkpoint, tmp_path, name):
    from nybble._models.calibration.own_text.sampling import cache_bytes_of_row

    model = copy_of(checkpoint(name), tmp_path)
    assert share_drawn_as_by(original_model(checkpoint(name)), model, VOCABULARY) > 0.4
    assert cache_bytes_of_row(model, 30) > 30 * 4 * 32


def test_the_copy_computes_from_a_file_that_has_no_name(checkpoint, tmp_path):
    from nybble.torch._memory import is_mapped

    model = copy_of(checkpoint("qwen3moe"), tmp_path)
    layer = model.model.layers[0]
    assert all(is_mapped(each._memory) for each in (model.lm_head.weight, layer.self_attn.o_proj.weight))
    assert is_mapped(layer.mlp.experts.down_proj._memory)
    assert list(tmp_path.iterdir()) == []


def test_a_large_model_gets_a_copy_of_four_bits(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble._models.calibration.own_text.copies._LARGE_WEIGHTS", 1e6)
    assert copy_of(checkpoint("llama"), tmp_path).model.layers[1].mlp.up_proj.weight.format == "q4_k"


def test_an_end_is_followed_by_the_next_opening(small, tmp_path):
    from nybble._models.calibration.own_text.sampling import sample

    model, rows = copy_of(small, tmp_path), torch.empty(2, 9, dtype=torch.long)
    model.lm_head.register_forward_hook(lambda *given: given[2].index_fill(2, torch.tensor(9), 99))
    list(sample(model, rows, 0, [iter([[1, 3], [1, 4], [1, 5]]), repeat([2, 6])], {9}, [2], VOCABULARY))
    assert rows.tolist() == [[1, 3, 9, 2, 1, 4, 9, 2, 1], [2, 6, 9, 2, 6, 9, 2, 6, 9]]


def test_the_text_is_varied_and_has_chats_where_there_is_a_template(tiny_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_small_model(tmp_path / "model", "llama", 192, num_hidden_layers=1)
    tokenizer = original_tokenizer(folder)

    def texts():
        rows = written(folder, 8 * 192).view(16, -1).tolist()
        return [tokenizer.decode(row, skip_special_tokens=False) for row in rows]

    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    rows = texts()
    assert len({row[:20] for row in rows}) > 12
    assert all(row.startswith("<s>") and row.endswith("</s>") for row in rows)
    assert sum("<|im_end|> \n<|im_start|> assistant\n" in row for row in rows) == 3
    assert any("#include" in row for row in rows)

    (folder / "chat_template.jinja").write_text("{{ raise_exception('No') }}")
    assert own_text(folder).notes == ["the model's own text has no chats, since the chat template failed (No)"]


def test_a_bound_on_the_cache_makes_smaller_batches_of_the_same_text(small, monkeypatch):
    from nybble._models.calibration import own_text as module

    expected, batches, sample = written(small), [], module.sample
    row_bytes = CONTEXT // 2 * 2 * 2 * 8 * 4  # Keys and values, of two heads of eight floats.
    monkeypatch.setattr(module, "_CACHE_BYTES", 6 * row_bytes)
    monkeypatch.setattr(module, "sample", lambda *given: batches.append(len(given[1])) or sample(*given))
    assert (written(small) == expected).float().mean() > 0.9
    assert batches == [6, 5, 5]


def test_the_same_run_gives_the_same_file_and_shows_its_progress(small):
    shown = []
    conversion = Conversion(small, "first.gguf", "q4_0", calibrate="auto", calibration_tokens=256)
    conversion.run(lambda *state: shown.append(state))
    torch.rand(1)
    nb.convert(small, "second.gguf", "q4_0", calibrate="auto", calibration_tokens=256)
    assert Path("first.gguf").read_bytes() == Path("second.gguf").read_bytes()
    assert sorted(map(str, Path().iterdir())) == ["first.gguf", "second.gguf"]
    shares = [done for done, _ in shown]
    assert (shares, shares[-1]) == (sorted(shares), pytest.approx(1))
    assert sum(what == "writing a text to calibrate on" for _, what in shown) > CONTEXT // 2


@pytest.mark.slow
def test_it_loses_less_than_no_calibration(checkpoint, converted, text, tmp_path):
    folder = checkpoint("qwen2")
    path = nb.convert(folder, tmp_path / "out.gguf", "q4_0", calibrate="auto", calibration_tokens=2048).path
    assert divergence(folder, path, text) < 0.9 * divergence(folder, converted("qwen2", "q4_0"), text)


@pytest.mark.parametrize("steps", [3, 30], ids=["copying", "writing"])
def test_an_interrupted_run_leaves_nothing(small, steps):
    def interrupt(_, what, shown=[]):  # noqa: B006
        shown.append(what)
        if shown.count("writing a text to calibrate on") == steps:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Conversion(small, "out.gguf", "q4_0", calibrate="auto").run(interrupt)
    assert list(Path().iterdir()) == []


def test_a_file_of_that_name_wins_and_a_folder_does_not(nybble, small):
    Path("auto").write_text("The ferry left.")
    assert "auto is too short" in nybble("quantize", small, "out.gguf", "--calibrate", "auto")[2]
    Path("auto").unlink()
    with pytest.raises(FileNotFoundError):
        nb.convert(small, "out.gguf", calibrate=Path("auto"))
    Path("auto").mkdir()
    assert nybble("quantize", small, "out.gguf", "--calibrate", "auto", "--tokens", 256, "--size", "70kB")[0] == 0


def test_a_dry_run_writes_no_text(small, monkeypatch):
    monkeypatch.delattr("nybble._models.calibration.own_text.OwnText.write")
    assert nb.convert(small, "out.gguf", calibrate="auto", dry_run=True).output_bytes


def test_the_models_own_way_of_sampling_is_ignored(small):
    expected = written(small)
    edit_json(small / "generation_config.json", {"do_sample": True, "top_k": 1})
    path = nb.convert(small, "float.gguf", "f32", metadata={"general.sampling.mirostat": 2}).path
    assert torch.equal(written(path), expected)


def test_an_encoder_is_refused_before_any_work(checkpoint, tmp_path):
    with pytest.raises(ValueError, match=r"cannot generate text: .*; give calibration a text file$"):
        Conversion(checkpoint("bert"), tmp_path / "out.gguf", calibrate="auto")


def test_a_weight_that_is_not_finite_is_named(small):
    edit_weights(small, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].put(34, np.nan))
    with pytest.raises(ValueError, match=r"layers.0.mlp.up_proj.*\[1, 2\] is nan"):
        nb.convert(small, "out.gguf", calibrate="auto")
    assert list(Path().iterdir()) == []


def test_a_model_that_would_forget_its_text_is_refused(tiny_models):
    from nybble._models.calibration.own_text.sampling import cache_bytes_of_row

    config = transformers.RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2)
    with pytest.raises(ValueError, match="RwkvForCausalLM has no cache of the usual kind"):
        cache_bytes_of_row(transformers.RwkvForCausalLM(config).eval(), 8)

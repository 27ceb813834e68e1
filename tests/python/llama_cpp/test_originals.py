"""Calibrating files that llama.cpp's converter wrote, by the modules of their originals."""

import subprocess
import sys

import numpy as np
import pytest

import nybble as nb
import originals
from drawing import share_drawn_as_by
from nybble._models.conversion.locate import open_source
from originals import ORIGINALS
from tiny_models import relative_rms, save_text, torch, transformers


@pytest.fixture(scope="module")
def made(llama_source, tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    command = [sys.executable, "-B", originals.__file__, llama_source, folder]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return folder


def _model(made, name):
    return getattr(transformers, ORIGINALS[name][0]).from_pretrained(made / name, dtype=torch.float32)


def _results(model, ids):
    shifted = {"decoder_input_ids": torch.nn.functional.pad(ids[:, :-1], (1, 0))} if hasattr(model, "decoder") else {}
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **shifted)[0]


@pytest.mark.parametrize("name", ORIGINALS)
def test_every_matrix_is_found_and_the_file_computes_what_transformers_does(made, name):
    from nybble._models.calibration.matched.network import MatchedNetwork
    from nybble._models.calibration.original import run_original

    network = MatchedNetwork(open_source(made / f"{name}.gguf"), made / name)
    network.prepare()
    assert network.unmatched == []
    ids = torch.from_numpy(np.random.default_rng(0).integers(0, 259, (2, 24)))
    *_, first, second = run_original(network, ids)
    # Falcon-H1's file has products with its multipliers, which are rounded to bf16.
    bound = 1e-2 if name == "falcon-h1" else 1e-4
    assert relative_rms(torch.stack([first, second]), _results(_model(made, name), ids)) < bound


@pytest.mark.parametrize("name", ORIGINALS)
def test_an_original_writes_text_by_its_own_predictions_unless_it_has_an_encoder(made, tmp_path, name):
    from nybble._models.calibration.matched.network import MatchedNetwork
    from nybble._models.calibration.own_text import OwnText

    network = MatchedNetwork(source := open_source(made / f"{name}.gguf"), made / name)
    if name in ("bert", "t5", "t5encoder"):
        with pytest.raises(ValueError, match="give calibration a text file"):
            OwnText(source, network, 32, 32, tmp_path)
        return
    own_text = OwnText(source, network, 32, 32, tmp_path)
    network.prepare()
    assert list(own_text.write())[-1].shape == (1, 32)
    assert share_drawn_as_by(_model(made, name), network.original.quantized_model("q8_0"), network.tokens) > 0.4


def _three_files(made, name, text, folder):
    """Plain, calibrated, and fitted to the plain one's size and a twentieth."""
    source, options = made / f"{name}.gguf", {"calibrate": text, "calibration_tokens": 512, "original": made / name}
    plain = nb.convert(source, folder / "plain.gguf", "q4_0")
    calibrated = nb.convert(source, folder / "calibrated.gguf", "q4_0", **options)
    assert [note for note in calibrated.notes if "plain search" in note or "no effect" in note] == []
    sized = nb.convert(source, folder / "sized.gguf", size=int(1.05 * plain.output_bytes), **options)
    return plain.path, calibrated.path, sized.path


@pytest.mark.parametrize("name", ["gptneox", "falcon-h1", "qwen2moe"])
def test_llama_cpp_finds_that_calibrating_and_choosing_formats_lose_less(made, llama_cpp, text, tmp_path, name):
    lines = save_text(tmp_path / "other.txt", seed=1, lines=3).read_text().splitlines()
    plain, calibrated, sized = (
        relative_rms(*([llama_cpp.last_logits(each, line[:60])[1] for line in lines] for each in (path, source)))
        for source in [made / f"{name}.gguf"]
        for path in _three_files(made, name, text, tmp_path)
    )
    assert max(calibrated, sized) < 0.9 * plain


@pytest.mark.parametrize("name", ["t5", "t5encoder", "gemma3n"])
def test_transformers_finds_the_same_with_the_decoded_weights(made, text, tmp_path, name):
    """llama-debug runs none of these."""
    import gguf

    tokenizer = transformers.AutoTokenizer.from_pretrained(made / name)
    ids = torch.tensor(tokenizer.encode(save_text(tmp_path / "other.txt", seed=1).read_text())[:256]).view(4, -1)
    model, names = _model(made, name), gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], 4)
    expected, errors = _results(model, ids), []
    for path in _three_files(made, name, text, tmp_path):
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for key, parameter in model.named_parameters():
            tensor = tensors.get(names.get_name(key, [".weight"]))
            if tensor is not None and tensor.data.shape != parameter.shape and tensor.data.ndim == 2:
                parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        errors.append(relative_rms(_results(model, ids), expected))
    assert max(errors[1:]) < 0.9 * errors[0]

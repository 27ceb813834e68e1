"""Running, calibrating and measuring each family a block at a time, against transformers' whole model."""

import numpy as np
import pytest

import nybble as nb
from families import FAMILIES
from marks import slow_except
from nybble._models.conversion.locate import open_source
from tiny_models import (
    MODELS,
    logits,
    nybble_torch,
    original_model,
    original_tokenizer,
    relative_rms,
    save_text,
    torch,
)


@pytest.mark.parametrize("name", FAMILIES | MODELS)
def test_running_a_block_at_a_time_equals_transformers(checkpoint, name):
    from nybble._models.calibration.family import FamilyNetwork
    from nybble._models.calibration.original import run_original

    ids = np.random.default_rng(0).integers(0, 600, (2, 90))
    *_, first, second = run_original(FamilyNetwork(open_source(checkpoint(name))), torch.from_numpy(ids))
    model = original_model(checkpoint(name))
    assert relative_rms(torch.stack([first, second]), [logits(model, window) for window in ids.tolist()]) < 1e-4


@pytest.mark.parametrize("name", slow_except("deepseek2", list(FAMILIES)))
def test_calibrating_and_then_choosing_formats_each_lose_less(checkpoint, converted, text, tmp_path, name):
    folder, plain = checkpoint(name), converted(name, "q4_0")
    options = {"calibrate": text, "calibration_tokens": 1024}
    calibrated = nb.convert(folder, tmp_path / "calibrated.gguf", "q4_0", **options)
    assert [note for note in calibrated.notes if "never reached" in note] == []
    sized = nb.convert(folder, tmp_path / "sized.gguf", size=int(1.05 * plain.stat().st_size), **options)

    ids = original_tokenizer(folder).encode(save_text(tmp_path / "other.txt", seed=1).read_text()).ids[:384]
    windows, original = np.reshape(ids, (-1, 48)).tolist(), original_model(folder)
    expected = [logits(original, window) for window in windows]
    models = (nybble_torch.from_pretrained(path, activations="float") for path in (plain, calibrated.path, sized.path))
    errors = [relative_rms([logits(model, window) for window in windows], expected) for model in models]
    assert errors[0] * 0.9 > errors[1] > errors[2]

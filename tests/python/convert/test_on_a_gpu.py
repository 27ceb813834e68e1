"""Calibrating on a GPU: on a device that only pretends to be one, and on a real one if there is one."""

import os
from contextlib import nullcontext
from functools import partial

import pytest

import nybble as nb
from marks import slow_except
from nybble._models.convert import Conversion
from tiny_models import divergence, relative_rms, save_small_model, torch


@pytest.fixture(params=["pretended", "cuda"])
def on_gpu(request, monkeypatch):
    """Gives the device to ask for, and a context in which to convert."""
    if request.param == "cuda":
        if os.environ.get("NYBBLE_TESTED_CUDA") != "gpu" and not torch.cuda.is_available():
            pytest.skip("torch's CUDA tensors need a GPU")
        return request.getfixturevalue("cuda"), nullcontext

    import pretend_gpu

    def pretending():
        monkeypatch.setattr("nybble._models.calibration.study.torch_device", lambda _: pretend_gpu.DEVICE)
        monkeypatch.setattr("nybble._models.calibration.needs.timing.seconds_each", lambda *_: 1e-9)
        monkeypatch.setattr("nybble._models.convert.interruptible", lambda items: (item for item in items))
        return pretend_gpu.pretending(monkeypatch)

    return "cpu", pretending


@pytest.mark.parametrize("name", slow_except("llama", ["llama", "gpt2", "deepseek2", "gpt-oss", "qwen3next"]))
def test_it_resumes_and_does_as_well_as_the_cpu(on_gpu, text, tmp_path, name):
    def stop(_, what):
        if what == "calibrating block 1":
            raise KeyboardInterrupt

    def conversion(name, device):
        options = {"calibrate": text, "calibration_tokens": 256, "save_imatrix": tmp_path / f"{name}.imatrix"}
        return Conversion(model, tmp_path / f"{name}.gguf", size=size, device=device, **options)

    (device, context), model = on_gpu, save_small_model(tmp_path / "model", name, 256)
    size = nb.convert(model, tmp_path / "plain.gguf", "q5_0", dry_run=True).output_bytes
    by_cpu = conversion("cpu", "cpu").run()
    with context() as calls:
        with pytest.raises(KeyboardInterrupt):
            conversion("gpu", device).run(stop)
        by_gpu = conversion("gpu", device).run()
    if calls is None:
        assert conversion("again", device).run().path.read_bytes() == by_gpu.path.read_bytes()
    else:
        assert calls >= {"linear", "linear_backward", "quantize", "quantize_with_feedback"}
    assert any(note.startswith("resuming after 1 of") for note in by_gpu.notes)
    assert divergence(model, by_gpu.path, text) < 1.5 * divergence(model, by_cpu.path, text)
    expected, actual = (nb.load(tmp_path / f"{each}.imatrix") for each in ("cpu", "gpu"))
    assert max(relative_rms(actual[key], expected[key]) for key in expected) < 0.1


def test_the_pretended_device_refuses_what_a_gpu_would(monkeypatch):
    from pretend_gpu import DEVICE, pretending

    with pretending(monkeypatch):
        there, here = torch.ones(32, device=DEVICE), torch.ones(32)
        assert (there + here.to(DEVICE) + torch.tensor(1.0))[torch.tensor([0])].cpu().numpy().tolist() == [3]
        for wrong in (
            lambda: there + here,
            lambda: here[there.long()],
            lambda: (there * 2).numpy(),
            lambda: nb.quantize(there, "q4_0", importance=here),
        ):
            with pytest.raises(RuntimeError):
                wrong()


def test_torchs_settings_are_exact_for_a_while(request):
    from nybble._models.calibration.gpu import exactly

    def settings():
        precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
        return *precisions, torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.flash_sdp_enabled()

    products = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    before = settings()
    with exactly(torch.device("cuda")):
        assert settings() == ("ieee", "ieee", True, False)
    assert settings() == before


def test_a_device_that_is_not_there_is_refused_before_the_model_is_opened(nybble, text, tmp_path, monkeypatch):
    command = ("quantize", tmp_path / "absent", tmp_path / "out.gguf", "--device")
    for device, cause in (("gpu", "expected cpu, cuda or"), ("opencl", "expected cpu"), ("cuda:99", "cuda:99")):
        status, _, errors = nybble(*command, device)
        assert (status, cause in errors) == (1, True)
    monkeypatch.setattr("nybble._models.conversion.options._device", str)
    assert "cannot run the model on cuda:99: torch" in nybble(*command, "cuda:99", "--calibrate", text)[2]


def test_a_device_that_searched_nothing_is_noted(nybble, checkpoint, tmp_path):
    command = ("quantize", checkpoint("llama"), tmp_path / "out.gguf", "--device", "cpu", "--dry-run")
    assert "--device had no effect: the fast method does not search" in nybble(*command, "--method", "fast")[2]
    assert "--device" not in nybble(*command)[2]

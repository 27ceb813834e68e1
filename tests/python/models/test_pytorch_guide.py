"""The recipe of the PyTorch guide."""

import re
from pathlib import Path

from tiny_models import relative_rms, torch

GUIDE = Path(__file__).parents[3] / "docs/pytorch.md"


def test_the_guide_s_python(gpt2, needs, tmp_path, monkeypatch):
    needs("peft")
    monkeypatch.chdir(tmp_path)
    # Generating code for a whole model takes minutes. test_custom_ops.py does it for a small one.
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *model, **options: compile(*model, **options | {"backend": "aot_eager"})
    )
    run = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)), run)
    assert run["text"] == "one, two, three, four, five, six,"
    assert run["report"].nbytes < (tmp_path / "gpt2.pt").stat().st_size < 1.02 * run["report"].nbytes
    with torch.no_grad(), run["tuned"].disable_adapter():
        assert relative_rms(run["logits"], run["tuned"](run["prompt"].input_ids).logits) < 1e-3
    assert run["losses"][-1] < 0.8 * run["losses"][0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()

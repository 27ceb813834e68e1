"""What a run says that it needs, and its refusal to start without that."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import nybble as nb
from nybble._models.convert import Conversion
from tiny_models import edit_json, save_model, torch

STATEMENT = r"takes about \d+ \w+, up to [\d.]+ [MG]B of memory, and [\d.]+ [kM]B of disk with the output"


@pytest.fixture
def spare(monkeypatch):
    return lambda nbytes: monkeypatch.setattr("nybble._models.calibration.needs.spare_bytes", lambda: nbytes)


def test_the_command_says_it_first_and_a_dry_run_too(nybble, checkpoint, text, tmp_path):
    command = ("quantize", checkpoint("llama"), tmp_path / "out.gguf", "--calibrate", text, "--tokens", 256)
    assert re.search(f"nybble: note: a real run {STATEMENT}", nybble(*command, "--dry-run")[2])
    assert list(tmp_path.iterdir()) == []
    status, output, errors = nybble(*command, "--json")
    assert (status, json.loads(output)["dry_run"]) == (0, False)
    assert re.match(f"nybble: note: this {STATEMENT}\n", errors)


def test_it_is_refused_without_the_memory(nybble, checkpoint, text, tmp_path, spare):
    model, out = checkpoint("llama"), tmp_path / "out.gguf"
    spare(10**8)
    status, _, errors = nybble("quantize", model, out, "--calibrate", text)
    assert status == 1
    assert re.search(r"out of memory: running this model takes up to .*B, and .*B can be had", errors)
    with pytest.raises(MemoryError):
        nb.convert(model, out, size="2MB", dry_run=True)
    assert "would be refused: running this model" in nb.convert(model, out, calibrate=text, dry_run=True).notes[-1]
    assert list(tmp_path.iterdir()) == []
    nb.convert(model, out)


def test_it_is_refused_without_the_disk(checkpoint, text, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(OSError, match=rf"take about .* in {tmp_path}, which has 1.0 MB free"):
        Conversion(checkpoint("llama"), tmp_path / "out.gguf", calibrate=text)


def test_a_gpus_own_memory_counts(checkpoint, text, tmp_path, monkeypatch):
    needs = Conversion(checkpoint("llama"), tmp_path / "out.gguf", calibrate=text)._study.needs
    needs = replace(needs, device=torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**10, 10**11))
    needs.check_memory()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**8, 10**11))
    with pytest.raises(MemoryError, match=r"and cuda:1 has 100\.0 MB"):
        needs.check_memory()


def test_a_model_on_the_hub_is_refused_before_its_weights_come(editable, hub, text, tmp_path, spare):
    hub["owner/model"] = folder = editable()
    edit_json(folder / "config.json", lambda config: config.update(intermediate_size=50_000))
    spare(9 * 10**9)  # The moments of the feed-forward's last matrix alone take 10 GB.
    with pytest.raises(MemoryError, match="takes at least 1"):
        nb.convert("owner/model", tmp_path / "out.gguf", calibrate=text)
    assert list((tmp_path / "cache").rglob("*.safetensors")) == []


def test_progress_runs_evenly_to_the_end(checkpoint, text, tmp_path):
    shares, out = [], tmp_path / "out.gguf"
    Conversion(checkpoint("gpt2"), out, calibrate=text, calibration_tokens=256).run(lambda done, _: shares.append(done))
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    assert sum(share == 1 for share in shares) < 4


_MEASURING = """
import json, sys
from nybble._models.convert import Conversion
from resident import status

small, model, out, options = *sys.argv[1:4], json.loads(sys.argv[4])
Conversion(small, out, **options).run()  # The first run brings in the libraries' code and buffers.
conversion = Conversion(model, out, **options)
before = status("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
conversion.run()
print(status("VmHWM") - before, conversion._study.needs.memory_bytes())
"""


@pytest.mark.slow
def test_the_peak_is_within_its_bound_and_ten_bytes_a_moment(checkpoint, text, tmp_path, monkeypatch):
    depth = 6144
    model = save_model(tmp_path / "model", "llama", intermediate_size=depth, num_hidden_layers=1)
    options = {"calibrate": str(text), "calibration_tokens": 256, "overwrite": True}
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=":")
    command = [sys.executable, "-c", _MEASURING, checkpoint("llama"), model, tmp_path / "out.gguf", json.dumps(options)]
    grown, bound = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert 4 * depth**2 < grown <= min(10 * depth**2, bound), grown / depth**2

"""The manual's Python and `nybble` commands. Tiny models stand in for the hub's, in folders named like their ids."""

import functools
import shutil

import pytest

import diffusion_models
import manual
from marks import slow_except
from tiny_models import CHAT_TEMPLATE, relative_rms, save_text, torch
from torch_models import assert_same_model, is_quantized, load, output_of, randomized

pytestmark = pytest.mark.usefixtures("tiny_models")

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-biases",
    "openai-community/gpt2": "gpt2",
    "MODEL": "llama",
    "ORIGINAL": "llama",
}
CHECKED_BELOW = ("README.md", "docs/diffusion.md", "docs/pytorch.md", "docs/saving.md")


@pytest.fixture(autouse=True)
def _a_reader_s_folder(checkpoint, converted, small_bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tiny in MODELS.items():
        shutil.copytree(checkpoint(tiny), name)
    (tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct/chat_template.jinja").write_text(CHAT_TEMPLATE)
    for name in ("MODEL.gguf", "QUANTIZED.gguf"):
        shutil.copy(converted("llama", "q4_k_m"), name)
    shutil.copy(converted("llama", "bf16"), "model-bf16.gguf")
    for seed, name in enumerate(("notes.txt", "other-notes.txt")):
        save_text(tmp_path / name, seed)


@pytest.mark.parametrize(
    "page",
    slow_except(
        "docs/python.md",
        [page for page in manual.PAGES if manual.runnable(page) and page not in (*manual.ON_A_DEVICE, *CHECKED_BELOW)],
    ),
)
def test_a_page_runs(page):
    manual.run(page)


def test_the_readme():
    names = manual.run("README.md", model=torch.nn.Linear(256, 16))
    assert names["model"].weight.format == "q4_k"
    assert relative_rms(names["y"], names["w"][:16] @ names["w"].T) < 0.1


def test_the_pytorch_guide(needs, tmp_path, monkeypatch):
    needs("peft")
    # Generating code for a whole model takes minutes. test_custom_ops.py does it for a small one.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.manual_seed(0)
    names = manual.run("docs/pytorch.md")
    assert_same_model(names["reloaded"], load("openai-community/gpt2", names["NybbleConfig"]()))
    assert names["text"].startswith("one, two, three, four,")
    assert names["report"].nbytes < (tmp_path / "gpt2.pt").stat().st_size < 1.05 * names["report"].nbytes
    assert names["loaded"].lm_head.weight is names["loaded"].transformer.wte.weight
    with torch.no_grad(), names["tuned"].disable_adapter():
        assert relative_rms(names["logits"], names["tuned"](names["prompt"].input_ids).logits) < 1e-3
    assert names["losses"][-1] < 0.95 * names["losses"][0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    ids, table = names["ids"], names["table"]
    with torch.no_grad():
        logits = (names[name](ids).logits[0, :-1, : len(table)] for name in ("tuned", "merged"))
        trained, merged = (torch.nn.functional.cross_entropy(each, ids[0, 1:]) for each in logits)
    assert abs(merged - trained) < 0.25 * (names["losses"][0] - trained)
    assert (len(table), table.format) == (len(names["tokenizer"]), "q6_k")
    assert relative_rms(table[-1], table[names["tokenizer"](" byte").input_ids[0]]) < 0.03


@pytest.mark.slow
def test_the_diffusion_guide(needs, tmp_path):
    needs("diffusers"), needs("peft")
    diffusion_models.save_stand_ins(tmp_path)
    names = manual.run("docs/diffusion.md")
    pipe = names["pipe"]
    assert pipe.transformer.transformer_blocks[0].attn.to_q.weight.format == "q4_k"
    assert pipe.text_encoder_2.shared.weight.format == "q8_0"
    assert names["sd3"].transformer_blocks[0].attn.to_v.weight.format == "q5_k"
    assert names["image"].size == (512, 512)
    assert names["styled"].tobytes() != names["image"].tobytes()
    assert names["own"][0].weight.format == "q4_k"


@pytest.mark.slow
def test_the_page_on_saving(needs):
    needs("accelerate"), needs("diffusers")
    randomized(diffusion_models.empty_model("flux-schnell").to_empty(device="cpu")).save_pretrained("FLUX/transformer")
    names = manual.run("docs/saving.md")
    assert_same_model(names["reloaded"], names["model"])
    assert_same_model(names["generator"].model, names["model"])
    assert not is_quantized(names["model"].model.layers[0].mlp.up_proj.weight)
    assert relative_rms(output_of(names["offloaded"]), output_of(names["model"])) < 0.05
    assert torch.equal(names["again"].proj_out.weight, names["transformer"].proj_out.weight)

"""The manual's Python and `nybble` commands. Tiny models stand in for the hub's, in folders named like their ids."""

import functools
import shutil

import pytest

import diffusion_models
import manual
from marks import slow_except
from tiny_models import CHAT_TEMPLATE, relative_rms, save_text, torch
from torch_models import assert_same_model, is_quantized, output_of, randomized

pytestmark = pytest.mark.usefixtures("tiny_models")

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-biases",
    "openai-community/gpt2": "gpt2",
    "MODEL": "llama",
    "ORIGINAL": "llama",
}
CHECKED_BELOW = (
    "README.md",
    *(f"docs/{page}.md" for page in ("diffusion", "lora", "pytorch", "pytorch-weights", "saving")),
)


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


def test_the_pytorch_guide(monkeypatch):
    # Generating code for a whole model takes minutes. test_custom_ops.py does it for a small one.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    names = manual.run("docs/pytorch.md")
    assert names["text"].startswith("one, two, three, four,")
    with torch.no_grad():
        assert relative_rms(names["logits"], names["model"](names["prompt"].input_ids).logits) < 1e-3


def test_the_page_on_lora(needs, tmp_path):
    needs("peft")
    torch.manual_seed(0)
    names = manual.run("docs/lora.md")
    assert names["losses"][-1] < 0.95 * names["losses"][0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    with torch.no_grad():
        trained, merged = (names[name](names["ids"], labels=names["ids"]).loss for name in ("tuned", "merged"))
    assert abs(merged - trained) < 0.25 * (names["losses"][0] - trained)


def test_the_page_on_quantized_weights():
    names = manual.run("docs/pytorch-weights.md")
    table, tokenizer = names["table"], names["tokenizer"]
    assert (len(table), table.format) == (len(tokenizer), "q6_k")
    assert relative_rms(table[-1], table[tokenizer(" byte").input_ids[0]]) < 0.03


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
def test_the_page_on_saving(needs, tmp_path):
    needs("accelerate"), needs("diffusers")
    randomized(diffusion_models.empty_model("flux-schnell").to_empty(device="cpu")).save_pretrained("FLUX/transformer")
    names = manual.run("docs/saving.md")
    assert_same_model(names["reloaded"], names["model"])
    assert_same_model(names["generator"].model, names["model"])
    assert torch.equal(output_of(names["loaded"]), output_of(names["model"]))
    assert (tmp_path / "smol.pt").stat().st_size < 1.1 * (tmp_path / "smol-q4/model.safetensors").stat().st_size
    assert not is_quantized(names["model"].model.layers[0].mlp.up_proj.weight)
    assert relative_rms(output_of(names["offloaded"]), output_of(names["model"])) < 0.05
    assert torch.equal(names["again"].proj_out.weight, names["transformer"].proj_out.weight)

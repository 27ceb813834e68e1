"""Files of llama.cpp's own converter get the formats that llama-quantize gives them, and llama.cpp runs the results."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import converted_by_llama_cpp
import llama_quantize
import nybble as nb
from converted_by_llama_cpp import MODELS, PROJECTORS
from nybble._models.conversion import floats, mixes
from nybble._models.conversion.locate import open_source
from nybble._models.conversion.plan import plan
from tiny_models import relative_rms

pytestmark = pytest.mark.usefixtures("tiny_models", "built_plugin")

MIXES = {name: mix for name, mix in mixes.mixes().items() if mix.output or name in ("f16", "bf16", "f32")}
# On a projector, llama-quantize aborts in the mixes that ask for the number of heads.
PROJECTOR_MIXES = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_k_s", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16")
# llama-quantize rounds this to blocks, and llama.cpp then crashes when it transposes them.
TRANSPOSED = "mm.input_projection.weight"


@pytest.fixture(scope="module")
def bf16(llama_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    command = [sys.executable, converted_by_llama_cpp.__file__, llama_source, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    yield lambda name: folder / f"{name}.gguf"
    for path in folder.iterdir():  # They take 300 MB.
        path.unlink()


def assert_same_choices(source, mix, theirs):
    items = plan(source, MIXES[mix], {}, has_importance=False)
    # Where llama-quantize falls back from Q2_K or Q3_K to Q4_0, nybble takes IQ4_NL, of the same size and less error.
    ours = {
        item.info.name: "q4_0"
        if item.fallback_from in ("q2_k", "q3_k") and item.info.format == "iq4_nl"
        else item.info.format
        for item in items
    }
    assert ours == theirs | ({TRANSPOSED: "f16"} if TRANSPOSED in theirs else {}), mix


@pytest.mark.parametrize("name", [*MODELS, *PROJECTORS])
def test_every_mix_chooses_as_the_newest_llama_quantize_does(bf16, name):
    source = open_source(bf16(name))
    assert source.architecture == ("clip" if name in PROJECTORS else name)
    for mix in PROJECTOR_MIXES if name in PROJECTORS else MIXES:
        if (theirs := llama_quantize.dry_run(bf16(name), mixes.file_type(mix))) is None:
            assert mix == "q1_0"  # It has no fallback for that.
        else:
            assert_same_choices(source, mix, theirs)


# That release does not know the fused matrices of qwen35, and opens no projector.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "qwen35"])
@pytest.mark.usefixtures("llama_cpp")
def test_the_released_program_chooses_the_same(bf16, name):
    for mix in ("q4_k_m", "q3_k_m", "iq2_m"):
        report = subprocess.run(["llama-quantize", "--dry-run", bf16(name), mix], capture_output=True, check=True)
        assert_same_choices(
            open_source(bf16(name)), mix, llama_quantize.formats_in(report.stderr.decode(errors="replace"))
        )


def test_what_llama_quantize_keeps_as_floats_is_kept_for_every_name_in_every_architecture(llama_source):
    text = (llama_source / "src/llama-arch.cpp").read_text()
    architectures = re.findall(r'\{ *LLM_ARCH_\w+, +"([\w.-]+)" *\}', text)
    architectures.remove("gptj")  # It has a name, and no model.
    names = {f"{name.replace('%d', '0')}.weight" for name in re.findall(r'\{ *LLM_TENSOR_\w+, +"(.+?)" *\}', text)}
    constants = (llama_source / "gguf-py/gguf/constants.py").read_text()
    names |= {
        re.sub(r"\{\w+\}", "0", name) + ".weight" for name in re.findall(r'"((?:v|a|mm)\.[\w.{}]*[\w}])"', constants)
    }
    assert len(architectures) > 150
    assert len(names) > 500
    # We keep more: positions, convolutions, codebooks, and what a projector does not multiply by.
    further = re.compile(r"pos|_ape|conv|codebook|query|mm\.input_projection")
    for architecture, theirs in llama_quantize.kept_as_floats(architectures, names):
        ours = {name for name in names if not floats.is_weight_matrix(name, (256, 256), architecture)}
        assert theirs - ours == set(), architecture
        assert [name for name in ours - theirs if not further.search(name)] == [], architecture


@pytest.mark.parametrize(
    "name", ["deepseek2", "falcon", "falcon-h1", "gemma3n", "jamba", "lfm2", "llama", "mamba", "qwen3next"]
)
def test_llama_cpp_runs_the_result_as_well_as_its_own(bf16, llama_cpp, tmp_path, name):
    ours = nb.convert(bf16(name), tmp_path / "ours.gguf", "q5_k_m").path
    paths = bf16(name), ours, llama_cpp.quantize(bf16(name), "q5_k_m")
    exact, *results = (llama_cpp.last_logits(path, "The ferry left")[1] for path in paths)
    our_error, their_error = (relative_rms(result, exact) for result in results)
    assert 0 < our_error < 1.5 * their_error < 1


def test_llama_imatrix_covers_what_is_asked_of_it(bf16, llama_cpp, text, tmp_path):
    name = "deepseek2"  # Its latent attention has an importance for each head, and it has both kinds of experts.
    importance = llama_cpp.importance(nb.convert(bf16(name), tmp_path / "f32.gguf", "f32").path, text, "gguf")
    report = nb.convert(bf16(name), tmp_path / "out.gguf", "q4_0", imatrix=importance)
    source, sums, result = nb.load(bf16(name)), nb.load(importance), nb.load(report.path)
    weighted = [each for each in report.tensors if each.format == "q4_0" and f"{each.name}.in_sum2" in sums]
    assert len(weighted) > 40
    for each in weighted[:12]:
        values = sums[f"{each.name}.in_sum2"].reshape(*each.shape[:-2], -1)
        assert result[each.name].tobytes() == nb.quantize(source[each.name], "q4_0", "best", values).tobytes()
    assert report.notes == ()


@pytest.mark.usefixtures("llama_cpp")
def test_llama_cpp_reads_an_image_with_a_quantized_projector(bf16, llama_source, tmp_path):
    def answer(projector):
        options = ("--image", llama_source / "tools/mtmd/test-1.jpeg", "--chat-template", "gemma", "--temp", "0")
        command = ["llama-mtmd-cli", "-m", bf16("gemma3"), "--mmproj", projector, "-p", "hi", "-n", "40", "-t", "1"]
        printed = subprocess.run([*command, "-c", "256", *options], capture_output=True, check=True).stdout
        assert len(printed) > 3
        return printed[:3]  # The program may end before its logging thread has printed the last tokens.

    report = nb.convert(bf16("mmproj-gemma3"), tmp_path / "mmproj.gguf", "q8_0")
    assert sum(tensor.format == "q8_0" for tensor in report.tensors) == 6 * 11
    assert answer(report.path) == answer(bf16("mmproj-gemma3"))


def test_compare_takes_llama_quantizes_file_which_has_dropped_axes(nybble, bf16, llama_cpp):
    original, quantized = nb.load(bf16("qwen2moe")), nb.load(llama_cpp.quantize(bf16("qwen2moe"), "q8_0"))
    assert any(info.shape != quantized.infos[name].shape for name, info in original.infos.items())
    rows = json.loads(nybble("compare", original.paths[0], quantized.paths[0], "--json")[1])["tensors"]
    errors = {format: [row["error"] for row in rows if row["format"] == format] for format in ("f32", "q8_0")}
    assert not any(errors["f32"])
    np.testing.assert_allclose(errors["q8_0"], 0.0054, rtol=0.2)  # That of 8 bits in blocks of 32 normal values.

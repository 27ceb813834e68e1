"""What a release wrote, every later one reads. record.py wrote the files, which are never to be written again."""

import json
import pickle

import gguf
import numpy as np
import pytest

import nybble as nb
from paths import RELEASES
from reference import assert_same_bits, nmse, normal, product


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


def releases_with(name):
    """For a kind of file that the first release did not write."""
    folders = sorted(path.parent for path in RELEASES.glob(f"*/{name}"))
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


def arrays_in(path):
    with np.load(path) as file:
        return dict(file)


@pytest.fixture
def expected(release):
    return arrays_in(release / "expected.npz")


def described_in(arrays):
    found = {name.removesuffix(".json"): json.loads(text.item()) for name, text in arrays.items() if ".json" in name}
    assert found
    return found.items()


def check(q, values):
    assert_same_bits(np.asarray(nb.dequantize(q)), values)
    x = normal(2, q.shape[-1])
    assert nmse(nb.matmul(x, q, activations="float"), product(x, values)) < 1e-10


def test_every_format_in_a_gguf_file(release):
    file, tensors = nb.load(release / "formats.gguf"), gguf.GGUFReader(release / "formats.gguf").tensors
    assert list(file) == [tensor.name for tensor in tensors]
    for tensor in tensors:
        got = file[tensor.name]
        assert file.infos[tensor.name].format == tensor.tensor_type.name.lower()
        if isinstance(got, nb.Tensor):
            assert_same_bits(nb.dequantize(got), gguf.dequantize(tensor.data, tensor.tensor_type))
        else:
            assert (got.dtype.name, got.shape, got.tobytes()) == (tensor.name, (2, 3), tensor.data.tobytes())


@releases_with("rare_formats.gguf")
def test_the_rare_formats_in_a_gguf_file(release, expected):
    file = nb.load(release / "rare_formats.gguf")
    assert len(file) >= 13
    for format, q in file.items():
        assert q.format == format
        check(q, expected[format])


def test_every_type_of_metadata(release):
    """A number's key is the name of its type."""
    metadata, fields = nb.load(release / "formats.gguf").metadata, gguf.GGUFReader(release / "formats.gguf").fields
    want = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in metadata.items()} == want
    for key, value in metadata.items():
        assert key.startswith("string") or np.asarray(value).dtype.name == key.removesuffix("s")


def test_the_bytes_of_every_stored_layout(release, expected):
    stored = arrays_in(release / "layouts.npz")
    for name, arguments in described_in(stored):
        q = nb.frombuffer(stored[name], **arguments)
        check(q, expected[name])
        assert q.to_layout("rows").to_layout(q.layout).tobytes() == stored[name].tobytes(), name


def test_mnns_tiles_and_tables(release, expected):
    stored = arrays_in(release / "mnn.npz")
    for name, arguments in described_in(stored):
        q = nb.from_mnn(stored[f"{name}.tiles"], stored[f"{name}.table"], **arguments)
        assert nmse(nb.dequantize(q), expected[name]) < 1e-12, name  # MNN's offsets are rounded once more


def test_pickled_tensors(release, expected):
    for name, q in pickle.loads((release / "tensors.pickle").read_bytes()).items():
        assert [q.format, q.layout] == [name.split("-")[0], name.split("-")[-1]]
        check(q, expected[name])


def test_pickles_from_opencl(release, expected, opencl):
    buffer, image, array = pickle.loads((release / "opencl.pickle").read_bytes())
    assert (buffer.device, image.device, array.device, image.storage) == (opencl, opencl, opencl, "image")
    for values in (nb.dequantize(buffer), nb.dequantize(image), array):
        assert_same_bits(np.asarray(values), expected["int4-symmetric-rows"])


def test_pickled_reports(release, expected):
    report, infos = pickle.loads((release / "reports.pickle").read_bytes())
    assert (type(report), report.output_bytes) == (nb.ConversionReport, (release / "model.gguf").stat().st_size)
    assert [each.nbytes for each in report.tensors] == [each.nbytes for each in infos] == expected["sizes"].tolist()


def test_a_converted_model_runs(release, expected, torch, needs):
    needs("transformers")
    models = needs("nybble.torch")
    ids = models.load_tokenizer(release / "model.gguf")(expected["text"].item(), return_tensors="pt").input_ids
    assert ids[0].tolist() == expected["ids"].tolist()
    with torch.no_grad():
        logits = models.from_pretrained(release / "model.gguf", activations="float")(ids).logits[0, -1]
    assert nmse(logits.numpy(), expected["logits"]) < 1e-9


def test_a_state_dict_loads_as_weights_only(release, expected, torch, needs):
    needs("transformers")
    models = needs("nybble.torch")
    state = torch.load(release / "state_dict.pt", weights_only=True)
    for name in ("table.weight", "head.weight", "conv.weight", "linear.weight"):
        assert isinstance(state[name], models.QuantizedWeight)
        assert_same_bits(state[name].dequantize().numpy(), expected[name])
    x = normal(2, 64)
    assert nmse((torch.from_numpy(x) @ state["conv.weight"]).numpy(), x @ expected["conv.weight"]) < 1e-7  # x is int16
    state["table.weight"].quantized.copy_from(nb.zeros((5, 32), state["table.weight"].format))
    assert not state["head.weight"].dequantize().any()  # They are still tied.


@releases_with("tails.pt")
def test_weights_with_scales_or_reordered_columns(release, expected, torch, needs):
    needs("nybble.torch")
    state = torch.load(release / "tails.pt", weights_only=True)
    assert len(state) == 3
    for name, weight in state.items():
        assert_same_bits(weight.dequantize().numpy(), expected[name])


@pytest.mark.parametrize(
    "folder", sorted(RELEASES.parent.glob("saved/*/*")), ids=lambda path: "-".join(path.parts[-2:])
)
def test_a_folder_from_save_pretrained(folder, torch, needs):
    """record_saved.py wrote these."""
    transformers, _ = needs("transformers"), needs("nybble.torch")
    expected = arrays_in(folder / "expected.npz")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    with torch.no_grad():
        assert nmse(model(torch.from_numpy(expected["ids"])).logits.numpy(), expected["logits"]) < 1e-10

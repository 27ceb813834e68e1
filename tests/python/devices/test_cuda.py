"""What is particular to CUDA in the Python API."""

import copy
import io
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import nybble as nb
from device_values import assert_close, normal
from nybble import _core
from nybble._ops.quantize import quantize_with_feedback
from reference import nmse

EMULATED = os.environ.get("NYBBLE_TESTED_CUDA") == "emulated"


@pytest.fixture
def q():
    return nb.quantize(normal(24, 64), "q4_0")


class Foreign:
    """Another library's array, which records the streams that it is asked for on."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize(
    ("type", "method"), [("q4_k", "best"), ("nvfp4", "best"), ("f8_e4m3", "best"), ("q4_0", "fast")]
)
def test_a_conversions_search_gives_the_cpus_bytes(cuda, tmp_path, monkeypatch, type, method):
    pytest.importorskip("gguf")
    weights = {
        "blk.0.ffn_up.weight": normal(4, 256).astype(ml_dtypes.bfloat16),
        "output.weight": normal(3, 256),
        "output_norm.weight": normal(256),  # This gives the output layer an importance.
    }
    nb.save(source := tmp_path / "model.gguf", weights, {"general.architecture": "llama"})
    devices, quantize = set(), nb.quantize
    expected = nb.convert(source, tmp_path / "cpu.gguf", type, method).path.read_bytes()
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(nb, "quantize", lambda w, *rest: devices.add(w.device) or quantize(w, *rest))
    assert nb.convert(source, tmp_path / "gpu.gguf", type, method, device="cuda").path.read_bytes() == expected
    assert (cuda in devices) == (method == "best")

    weights["output.weight"][2, 5] = np.nan
    nb.save(source, weights, {"general.architecture": "llama"})
    with pytest.raises(ValueError, match=r"output.weight.*\[2, 5\] is nan"):
        nb.convert(source, tmp_path / "bad.gguf", type, method, device="cuda")


def test_names(cuda, q):
    assert (nb.devices()[0], "cuda:0" in nb.devices()) == ("cpu", True)
    placed = q.to("cuda")
    assert (placed.device, placed.layout, placed.to("cuda:0"), nb.pack(placed)) == (cuda, "packed", placed, placed)
    assert repr(placed) == "nybble.Tensor(shape=(24, 64), format='q4_0', layout='packed', device='cuda:0')"
    with pytest.raises(RuntimeError, match=r"cannot use cuda:200: the last one on this machine is cuda:\d"):
        q.to("cuda:200")
    with pytest.raises(ValueError, match="q4_0 has no planar layout on cuda:0; it has rows, packed"):
        placed.to_layout("planar")


@pytest.mark.skipif(not EMULATED, reason="only the emulation has an old GPU")
def test_an_old_gpu(q):
    assert "cuda:2" not in nb.devices()
    with pytest.raises(RuntimeError, match=r"cuda:2: its compute capability is 7.5, and nybble needs 8.0"):
        q.to("cuda:2")


def test_exact_products(cuda):
    x, w = nb.quantize(normal(3, 70), "quint8"), nb.quantize(normal(9, 70), "qint4")
    bias = nb.matmul(x[0], w)
    want = nb.matmul(x, w, bias)
    for device in ["cpu", cuda]:
        got = nb.matmul(x.to(device), w.to(cuda), bias.to(cuda))
        assert (got.device, got.format, got.scale, got.tobytes()) == (device, "qint32", want.scale, want.tobytes())
    np.testing.assert_array_equal(np.asarray(nb.dequantize(got)), nb.dequantize(want))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.int8, bool])
def test_dlpack_keeps_types_and_strides(cuda, dtype):
    x = (4 * normal(5, 3)).astype(dtype)
    np.testing.assert_array_equal(nb.to_device(Foreign(nb.to_device(x, cuda)[3:0:-2]), "cpu"), x[3:0:-2], strict=True)


def test_quantizing_straight_into_the_packed_layout(cuda):
    got = nb.quantize(nb.to_device(normal(3, 256), cuda), "q4_k", layout="packed")
    assert (got.layout, got.tobytes()) == ("packed", nb.quantize(normal(3, 256), "q4_k").tobytes())


def test_dlpack_shares_memory(cuda):
    placed = nb.to_device(normal(4, 8), cuda)
    foreign = Foreign(placed[1:3])
    assert nb.relu(foreign, out=foreign, stream=0) is foreign
    assert (foreign.streams, foreign.__dlpack_device__()) == ([1, 1], (2, 0))
    np.testing.assert_array_equal(np.asarray(placed)[1:3], np.maximum(normal(4, 8)[1:3], 0))


def test_what_is_asked_of_torch(cuda, q, monkeypatch):
    """A stand-in takes torch's place, since torch has no CUDA tensors without a GPU."""

    class Tensor(Foreign):
        is_cuda = True
        detach = resolve_neg = lambda self: self

    made = []
    torch = SimpleNamespace(
        Tensor=Tensor,
        dtype=type("dtype", (), {}),
        float32=np.float32,
        empty=lambda shape, dtype, device: (
            made.append(Tensor(nb.to_device(np.empty(shape, dtype), device))) or made[-1]
        ),
        utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=lambda tensor: tensor.array.__dlpack__(stream=-1))),
        cuda=SimpleNamespace(
            is_initialized=lambda: True, current_stream=lambda _: SimpleNamespace(cuda_stream=0), stream=nullcontext
        ),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    got = nb.matmul(Tensor(nb.to_device(normal(2, 64), cuda)), q.to(cuda))
    assert made == [got]
    assert_close(got.array, nb.matmul(normal(2, 64), q, activations="float"))
    torch.int8 = np.int8
    w, *feedback = normal(2, 64), np.eye(64, dtype=np.float32), np.arange(64)
    fed = quantize_with_feedback(
        Tensor(nb.to_device(w, cuda)), "q4_0", *(Tensor(nb.to_device(a, cuda)) for a in feedback)
    )
    assert fed.to("cpu").tobytes() == np.asarray(made[1].array).tobytes()
    assert fed.tobytes() == quantize_with_feedback(w, "q4_0", *feedback).tobytes()


@pytest.mark.skipif(EMULATED, reason="torch's CUDA tensors need a GPU")
def test_torch_tensors_streams_and_graphs(cuda, torch):
    stack = nb.quantize(normal(3, 24, 64), "q4_0")
    placed, x = stack.to(torch.device(cuda)), torch.from_numpy(normal(2, 64)).to(cuda, torch.bfloat16)
    ids, side = torch.tensor([[2], [0]], device=cuda), torch.cuda.Stream()

    def assert_right(got):
        torch.cuda.synchronize()
        assert (got.device, got.dtype) == (x.device, torch.float32)
        want = nb.expert_matmul(x.float().cpu().numpy(), stack, ids.cpu().numpy(), activations="float")
        assert nmse(got.cpu().numpy(), want) < 2e-5

    assert_right(nb.expert_matmul(x, placed, ids, out_dtype=torch.float32))
    assert_right(nb.expert_matmul(x, placed, ids, out_dtype=torch.float32, stream=side))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = nb.expert_matmul(x, placed, ids, out_dtype=torch.float32)
    for expert in [1, 2]:
        ids.fill_(expert)
        graph.replay()
        assert_right(captured)

    own = nb.dequantize(placed)
    assert torch.from_dlpack(own).data_ptr() == own._address
    assert torch.equal(torch.from_dlpack(own), nb.dequantize(placed, torch.float32))
    assert nb.quantize(x, "q4_0").tobytes() == nb.quantize(x.cpu(), "q4_0").tobytes()


@pytest.mark.parametrize(
    "arrays",
    ["own", pytest.param("torch", marks=pytest.mark.skipif(EMULATED, reason="torch's CUDA tensors need a GPU"))],
)
def test_the_search_runs_where_the_weights_are(cuda, arrays, request):
    def there(array):
        return (
            nb.to_device(array, cuda)
            if arrays == "own"
            else request.getfixturevalue("torch").tensor(array, device=cuda)
        )

    w, order, importance = normal(5, 320), np.arange(320)[::-1].copy(), np.abs(normal(320))
    factor = np.tril(normal(320, 320) / 16, -1) + np.eye(320, dtype=np.float32)
    for search in [
        lambda moved: quantize_with_feedback(moved(w), "q5_1", moved(factor), moved(order)),
        lambda moved: quantize_with_feedback(moved(w), "q5_1", factor, order),
        lambda moved: nb.quantize(moved(w), "iq4_nl", "best", moved(importance)),
        lambda moved: nb.quantize(moved(w), "int4", "best"),
    ]:
        got = search(there)
        assert (got.device, got.to("cpu").tobytes()) == (cuda, search(np.asarray).tobytes())
    factor[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"the feedback at index \[7, 2\] is nan"):
        quantize_with_feedback(there(w), "q5_1", there(factor), there(order))


def test_the_kernels_of_a_torch_model_run_where_its_memory_is(cuda):
    """nybble's own arrays stand in for torch's, since both reach the kernels as DLPack capsules."""

    def run(kernel, q, shape, *own):
        memory = nb.to_device(np.empty(nb.pack(q.to(cuda)).nbytes, np.int8), cuda)
        nb.Tensor(_core.wrap(memory, q.to(cuda)._desc)).copy_from(q)
        out = nb.to_device(np.empty(shape, np.float32), cuda)
        own = [nb.to_device(each, cuda).__dlpack__() if isinstance(each, np.ndarray) else each for each in own]
        call = getattr(_core.TorchKernels(0, 0), kernel)
        call(memory.__dlpack__(), nb.pack(q)._desc, out.__dlpack__(), 2, 0, *own)
        return np.asarray(out)

    stack, x, ids = nb.quantize(normal(3, 40, 64), "q4_0"), normal(2, 64), np.array([[2], [3]])
    values = nb.dequantize(stack)
    assert_close(run("linear", stack[0], (2, 40), x, normal(40), 0), x @ values[0].T + normal(40))
    assert_close(
        run("expert_linear", stack, (2, 1, 40), x, None, 0, ids)[:, 0], np.stack([values[2] @ x[0], np.zeros(40)])
    )
    np.testing.assert_array_equal(run("embedding", stack[0], (2, 1, 64), ids), values[0][ids])
    np.testing.assert_array_equal(run("dequantize", stack[0], (24, 64), 16), values[0][16:])
    np.testing.assert_array_equal(run("dequantize", stack, (1, 40, 64), 1), values[1:2])


@pytest.mark.skipif(EMULATED, reason="torch's CUDA tensors need a GPU")
def test_a_torch_model_on_the_gpu(cuda, torch):
    nybble_torch = pytest.importorskip("nybble.torch")
    on_cpu = torch.nn.Sequential(torch.nn.Embedding(50, 256), torch.nn.Linear(256, 512), torch.nn.Linear(512, 40))
    model, ids = copy.deepcopy(on_cpu).to(cuda), torch.tensor([[1, 49, 7]])
    for each in (model, on_cpu):
        nybble_torch.quantize_(each, "q4_k", activations="float")
    expected = on_cpu(ids)
    expected.sum().backward()
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = copy.deepcopy(model)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    for each in (
        model,
        loaded,
        copy.deepcopy(on_cpu).to(cuda),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    ):
        each.zero_grad()
        actual = each(ids.to(cuda))
        actual.sum().backward()
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model[1].bias.grad.cpu(), on_cpu[1].bias.grad, rtol=1e-3, atol=1e-3)
    assert torch.equal(model.cpu()(ids), expected)


def test_whole_layers_take_arrays_on_either_side(cuda):
    stacks = [nb.quantize(normal(3, n, 32) / 4, "q4_0") for n in (64, 32)]
    x, ids, factors = normal(5, 32), np.arange(10).reshape(5, 2) % 3, normal(5, 2)

    def results(fused, down, moved):
        return [
            nb.expert_mlp(moved(x), fused, None, down, moved(ids), moved(factors), activations="float"),
            nb.gated_mlp(moved(x), down[0], down[1], down[2], "gelu", activations="float"),
            nb.matmul(moved(x), down[0], None, "float", out=moved(x.copy()), accumulate=True),
            *nb.matmul(moved(x), [fused[0], down[1]], None, "float"),
        ]

    wanted, placed = results(*stacks, np.asarray), [each.to(cuda) for each in stacks]
    for moved, kind in [(np.asarray, np.ndarray), (lambda array: nb.to_device(array, cuda), nb.DeviceArray)]:
        for got, want in zip(results(*placed, moved), wanted, strict=True):
            assert type(got) is kind
            assert nmse(np.asarray(got), want) < 1e-9

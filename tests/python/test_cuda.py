"""The Python API on a CUDA device, against the CPU. The kernels have their own checks in tests/cuda."""

import copy
import os
import pickle
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import nybble as nb


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32).astype(dtype)


def assert_close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=0, atol=1e-4 * np.abs(want).max())


@pytest.fixture
def q():
    return nb.quantize(normal(24, 64), "q4_0")


@pytest.fixture
def stack():
    return nb.quantize(normal(3, 24, 64), "int4", group_size=32)


class Foreign:
    """Another library's array, which records the streams that it is asked for on."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


def test_names(cuda, q):
    assert (nb.devices()[0], "cuda:0" in nb.devices()) == ("cpu", True)
    placed = q.to("cuda")
    assert (placed.device, placed.layout, placed.to("cuda:0"), nb.pack(placed)) == (cuda, "packed", placed, placed)
    assert repr(placed) == "nybble.Tensor(shape=(24, 64), format='q4_0', layout='packed', device='cuda:0')"
    with pytest.raises(RuntimeError, match=r"cannot use cuda:200: the last one on this machine is cuda:\d"):
        q.to("cuda:200")
    with pytest.raises(ValueError, match="q4_0 has no planar layout on cuda:0; it has rows, packed"):
        placed.to_layout("planar")


@pytest.mark.skipif(not os.environ.get("NYBBLE_EMULATED_CUDA"), reason="only the emulation has an old GPU")
def test_an_old_gpu(q):
    assert "cuda:2" not in nb.devices()
    with pytest.raises(RuntimeError, match=r"cuda:2: its compute capability is 7.5, and nybble needs 8.0"):
        q.to("cuda:2")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.int8, bool])
def test_arrays_go_there_and_back(cuda, dtype):
    x = (4 * normal(5, 3, 7)).astype(dtype)[::-1].transpose(0, 2, 1)
    placed = nb.to_device(x, cuda)
    assert (placed.shape, placed.dtype, placed.device, len(placed), placed.nbytes) == (
        x.shape,
        dtype,
        cuda,
        5,
        x.nbytes,
    )
    assert nb.to_device(placed, cuda) is placed
    for key in [slice(None), 3, -1, slice(3, 0, -2), slice(2, 2)]:
        np.testing.assert_array_equal(np.asarray(placed[key]), x[key], strict=True)
        np.testing.assert_array_equal(nb.to_device(Foreign(placed[key]), "cpu"), x[key], strict=True)
    np.testing.assert_array_equal(np.asarray(pickle.loads(pickle.dumps(placed))), x, strict=True)


def test_types_that_a_device_does_not_take(cuda, q):
    assert nb.to_device(np.ones(2), cuda).dtype == np.float32
    with pytest.raises(TypeError, match="x has type uint16; on a device it must be one of f32"):
        nb.to_device(np.ones(2, np.uint16), cuda)
    with pytest.raises(TypeError, match="ids has type int8; on a device it must be int32 or int64"):
        nb.gather(q.to(cuda), nb.to_device(np.ones(2, np.int8), cuda))


def test_a_result_is_where_its_input_is(cuda, q):
    x, bias, placed = normal(2, 3, 64), normal(24), q.to(cuda)
    want = nb.matmul(x, q, bias, "float")
    for activations in ["auto", "int8", "int16", "float"]:
        on_host = nb.matmul(x[:, ::-1], placed, bias, activations)
        assert type(on_host) is np.ndarray
        assert_close(on_host, want[:, ::-1])
    on_device = nb.matmul(nb.to_device(x, cuda), placed, bias)
    assert repr(on_device) == "nybble.DeviceArray(shape=(2, 3, 24), dtype=float32, device='cuda:0')"
    assert_close(on_device, want)
    out = np.zeros((24, 3, 2), np.float32).T
    assert nb.matmul(nb.to_device(x, cuda), placed, bias, out=out) is out
    assert_close(out, want)
    assert_close(nb.matmul(x, nb.to_device(nb.dequantize(q), cuda), bias), want)


def test_gather(cuda, q):
    values, placed = nb.dequantize(q), q.to(cuda)
    out = np.full((2, 64), 7, np.float32)
    with pytest.raises(IndexError, match=r"index \[1\] is 24"):
        nb.gather(placed, [3, 24], out=out)
    nb.gather(placed, [24, 3], "skip", out=out)
    np.testing.assert_array_equal(out, [np.full(64, 7), values[3]])
    ids = nb.to_device([3, 24], cuda)
    got = nb.gather(placed, ids)
    with pytest.raises(IndexError, match=r"on cuda:0: the id at index \[1\] is 24"):
        nb.synchronize()
    for each in [got, nb.gather(placed, ids, "skip")]:
        np.testing.assert_array_equal(np.asarray(each), [values[3], np.zeros(64)])


@pytest.mark.parametrize("place", [np.asarray, lambda array: nb.to_device(array, "cuda")], ids=["host", "device"])
def test_groups_experts_and_lists(cuda, q, stack, place):
    x, bias, sizes, ids = normal(5, 64), normal(3, 24), np.array([2, 0, 3]), np.array([[2, 0]] * 5)
    placed, want = stack.to(cuda), nb.grouped_matmul(x, stack, sizes, bias=bias, activations="float")
    assert_close(nb.grouped_matmul(place(x), placed, place(sizes), bias=place(bias)), want)
    assert_close(nb.grouped_matmul(place(x), placed, group_ends=[2, 2, 5], bias=list(place(bias))), want)
    assert_close(nb.grouped_matmul(place(x), list(placed), place(sizes), bias=place(bias)), want)
    first, second = nb.grouped_matmul([place(x[:2]), place(x)], [placed[0], q.to(cuda)], bias=[place(bias[0]), None])
    assert_close(first, want[:2])
    assert_close(second, nb.matmul(x, q, activations="float"))
    assert_close(
        nb.expert_matmul(place(x), placed, place(ids), place(bias)), nb.expert_matmul(x, stack, ids, bias, "float")
    )
    with pytest.raises(ValueError, match="add up to 4 rows"):
        nb.grouped_matmul(place(x), placed, [2, 0, 2])
    with pytest.raises(ValueError, match="product 1: the weights are on cpu, but the first are on cuda:0"):
        nb.grouped_matmul([x, x], [placed[0], q])


def test_exact_products(cuda):
    x, w = nb.quantize(normal(3, 70), "quint8"), nb.quantize(normal(9, 70), "qint4")
    bias = nb.matmul(x[0], w)
    want = nb.matmul(x, w, bias)
    for device in ["cpu", cuda]:
        got = nb.matmul(x.to(device), w.to(cuda), bias.to(cuda))
        assert (got.device, got.format, got.scale, got.tobytes()) == (device, "qint32", want.scale, want.tobytes())
    np.testing.assert_array_equal(np.asarray(nb.dequantize(got)), nb.dequantize(want))


@pytest.mark.parametrize(
    ("format", "layout"), [("q8_0", "rows"), ("q4_k", "packed"), ("quint4", "rows"), ("bf16", "rows")]
)
def test_quantize(cuda, format, layout):
    w = normal(3, 256, dtype=np.float16)
    got, want = nb.quantize(nb.to_device(w, cuda), format, layout=layout), nb.quantize(w, format)
    assert (got.device, got.layout, got.scale, got.tobytes()) == (cuda, layout, want.scale, want.tobytes())
    w[1, 7] = np.inf
    with pytest.raises(ValueError, match=r"index \[1, 7\] is inf"):
        nb.quantize(nb.to_device(w, cuda), format).tobytes()


def test_unary(cuda):
    x = normal(4, 9)
    placed = nb.to_device(x, cuda)
    for function in [nb.sqrt, nb.rsqrt, nb.log, nb.reciprocal, nb.relu]:
        np.testing.assert_array_equal(
            np.asarray(function(placed[::2], out_dtype="f16")), function(x[::2], out_dtype="f16"), strict=True
        )
    np.testing.assert_array_equal(np.asarray(nb.logical_not(nb.to_device(x > 0, cuda))), x <= 0, strict=True)
    integers = nb.to_device(np.array([-3, 4], np.int32), cuda)
    assert np.asarray(nb.relu(integers, out=integers)).tolist() == [0, 4]


def test_tensors_behave_as_on_the_cpu(cuda, q, stack, tmp_path):
    placed = q.to(cuda)
    made = [
        (placed[16:], q[16:]),
        (placed.take([5, 0]), q.take([5, 0])),
        (nb.stack([placed, q]), nb.stack([q, q])),
        (nb.concatenate([placed, placed]), nb.concatenate([q, q])),
        (placed.copy(), q),
        (copy.deepcopy(placed), q),
        (nb.frombuffer(nb.to_device(np.frombuffer(q.tobytes(), np.int8), cuda), "q4_0", q.shape), q),
    ]
    for got, want in made:
        assert (got.device, got.tobytes()) == (cuda, want.tobytes())
    np.testing.assert_array_equal(stack.to(cuda).to_affine()[0], stack.to_affine()[0])
    nb.save(tmp_path / "w.gguf", {"w": placed})
    assert nb.load(tmp_path / "w.gguf")["w"].to(cuda).tobytes() == q.tobytes()
    placed[:16].copy_from(q[8:].tobytes())
    assert placed.tobytes() == nb.concatenate([q[8:], q[16:]]).tobytes()


def test_operands_elsewhere(cuda, q):
    with pytest.raises(ValueError, match="is on cuda:0, but this operation runs on cpu; move it there"):
        nb.matmul(nb.to_device(normal(64), cuda), q)
    with pytest.raises(ValueError, match="a stream was given, but this operation runs on the CPU"):
        nb.matmul(normal(64), q, stream=0)
    with pytest.raises(TypeError, match="stream is 'main'"):
        nb.matmul(normal(64), q.to(cuda), stream="main")


def test_out_of_memory(cuda, q):
    ids = nb.to_device([1], cuda)
    endless = nb.DeviceArray(ids, ids._address, ids.dtype, (2**36,), ids._device, (0,))
    with pytest.raises(MemoryError, match=f"cannot allocate {2**44} bytes on cuda:0"):
        nb.gather(q.to(cuda), endless)
    np.testing.assert_array_equal(np.asarray(nb.gather(q.to(cuda), ids)), nb.dequantize(q)[1:2])


def test_dlpack_shares_memory(cuda):
    placed = nb.to_device(normal(4, 8), cuda)
    foreign = Foreign(placed[1:3])
    assert nb.relu(foreign, out=foreign, stream=0) is foreign
    assert (foreign.streams, foreign.__dlpack_device__()) == ([1, 1], (2, 0))
    np.testing.assert_array_equal(np.asarray(placed)[1:3], np.maximum(normal(4, 8)[1:3], 0))


def test_what_is_asked_of_torch(cuda, q, monkeypatch):
    """With a stand-in, since torch has no CUDA tensors without a GPU."""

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


@pytest.mark.skipif(bool(os.environ.get("NYBBLE_EMULATED_CUDA")), reason="torch's CUDA tensors need a GPU")
def test_torch_tensors_streams_and_graphs(cuda, torch, stack):
    placed, x = stack.to(torch.device(cuda)), torch.from_numpy(normal(2, 64)).to(cuda, torch.bfloat16)
    ids, side = torch.tensor([[2], [0]], device=cuda), torch.cuda.Stream()

    def assert_right(got):
        torch.cuda.synchronize()
        assert (got.device, got.dtype) == (x.device, torch.float32)
        assert_close(
            got.cpu(), nb.expert_matmul(x.float().cpu().numpy(), stack, ids.cpu().numpy(), activations="float")
        )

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

"""onnxruntime's MatMulNBits, with int8 activations."""

from collections.abc import Iterator

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import nybble as nb
from peers import Product

INT8_ACCURACY = 4


def products(q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int) -> Iterator[Product]:
    (n, k), (codes, scales, _) = q.shape, q.to_affine()
    unsigned = (codes + 8).astype(np.uint8).reshape(n, scales.shape[1], -1)
    packed = unsigned[..., 0::2] | unsigned[..., 1::2] << 4
    attributes = {"K": k, "N": n, "bits": 4, "block_size": q.group_size, "accuracy_level": INT8_ACCURACY}
    nodes, constants, outputs = [], [], []
    for i in range(copies):  # Each is rolled differently, so that no two can be merged.
        constants += [numpy_helper.from_array(np.roll(packed, i, 0), f"w{i}")]
        constants += [numpy_helper.from_array(np.roll(scales, i, 0), f"s{i}")]
        nodes += [
            helper.make_node(
                "MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], None, None, "com.microsoft", None, **attributes
            )
        ]
        outputs += [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None)]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)]
    model = helper.make_model(
        helper.make_graph(nodes, "products", inputs, outputs, constants),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    yield lambda: session.run(None, {"x": x})[0]

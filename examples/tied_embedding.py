"""One stored table as both a model's embedding and its output layer."""

import tempfile
from pathlib import Path

import numpy as np

import nybble as nb

table = np.random.default_rng(0).standard_normal((1000, 256), np.float32)
tokens = np.array([7, 999, 42])


def round_trip(tied: nb.Tensor) -> list[int]:
    """Embeds the tokens, and reads them back from the logits."""
    logits = nb.matmul(nb.gather(tied, tokens), tied)
    return logits.argmax(axis=1).tolist()


# From a GGUF file, both operations read the mapped bytes, and nothing is copied.
with tempfile.TemporaryDirectory() as folder:
    nb.save(Path(folder) / "model.gguf", {"token_embd.weight": nb.quantize(table, "q6_k")})
    print(round_trip(nb.load(Path(folder) / "model.gguf")["token_embd.weight"]))

# MNN's tiles serve both as well.
tiles, scales, coef = nb.quantize(table, "int4", group_size=64).to_mnn(np.float16)
print(round_trip(nb.from_mnn(tiles, scales, table.shape, bits=4, block=64, coef=coef)))

"""Records, in saved/VERSION, what `save_pretrained` writes. Run it once for each version of that format:

    PYTHONPATH=tests/python/support python tests/python/project/compatibility/record_saved.py

The logits that the folders must give are those of float models, whose weights were decoded without nybble.
"""

import copy
from pathlib import Path

import numpy as np
import torch

import nybble as nb
import nybble.torch as nt
from reference import decoded
from torch_models import is_quantized, small_model

IDS = torch.tensor([[3, 1, 4, 15, 9]])
SIZES = {"vocab_size": 16, "num_hidden_layers": 1}


def values_of(weight):
    values, tail = decoded(weight.quantized), nt._memory.split(weight._memory, weight._description)[1]
    if tail is not None and tail.dtype == torch.int32:
        values = values[:, np.argsort(tail.numpy())]
    elif tail is not None:
        grid = tail.numpy() if tail.ndim == values.ndim else tail.numpy()[..., None]
        values = values * grid.repeat(values.shape[-2] // grid.shape[-2], -2).repeat(
            values.shape[-1] // grid.shape[-1], -1
        )
    return torch.from_numpy(values).mT if weight.transposed else torch.from_numpy(values)


def give_tail(layer, format, tail):
    held = nt._memory.adopt(nb.quantize(layer.weight.detach(), format), tail)
    layer.weight = torch.nn.Parameter(nt._weight.wrap(held, False, "float", torch.float32), requires_grad=False)


def experts():
    """Stacks with scales, a tied table, a grid of scales and an order of columns."""
    widths = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 8, "num_experts": 2}
    model = small_model("qwen3_moe", **SIZES, **widths, tie_word_embeddings=True)
    twin, attention = copy.deepcopy(model), model.model.layers[0].self_attn
    give_tail(attention.q_proj, "f8_e4m3", torch.tensor([[1, 0.5], [2, 3]]))
    give_tail(attention.k_proj, "int4", torch.arange(64).roll(5).int())
    nt.quantize_(model, "nvfp4", lambda _, name: "experts" in name, "float")
    nt.quantize_(model, "q5_1", activations="float")
    return model, twin


def transposed():
    model = small_model("gpt2", vocab_size=16, n_layer=1, n_embd=32, n_positions=8)
    twin = copy.deepcopy(model)
    nt.quantize_(model, "q4_0", activations="float")
    return model, twin


if __name__ == "__main__":
    folder = Path(__file__).parent / "saved" / str(nt._record.VERSION)
    folder.mkdir(parents=True)  # A version is recorded once, and never changed.
    for make, shard_size in ((experts, "12KB"), (transposed, "1GB")):
        model, twin = make()
        model.save_pretrained(folder / make.__name__, max_shard_size=shard_size)
        twin.load_state_dict({k: values_of(v) if is_quantized(v) else v for k, v in model.state_dict().items()})
        np.savez(folder / make.__name__ / "expected.npz", ids=IDS, logits=twin(IDS).logits.detach())

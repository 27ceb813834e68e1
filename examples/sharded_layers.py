"""Shards a quantized layer by rows, and a layer of experts by experts, among the processes of torch.distributed.

python examples/sharded_layers.py write FOLDER 2
torchrun --standalone --nproc-per-node 2 examples/sharded_layers.py run FOLDER

`write` makes a file for each process, and computes the results in one. In `run`, each process maps its own file alone.
An output row depends only on its input row and its weights, so the results have the same bits.
"""

import sys
from pathlib import Path

import torch
from torch import distributed

import nybble as nb

OUTPUTS, DEPTH, EXPERTS, TOKENS, CHOSEN = 768, 512, 12, 9, 3


def write(folder: Path, processes: int) -> None:
    if OUTPUTS % processes or EXPERTS % processes:
        sys.exit(f"{processes} processes cannot share {OUTPUTS} rows and {EXPERTS} experts evenly")
    torch.manual_seed(0)
    weights = {
        "dense": nb.quantize(torch.randn(OUTPUTS, DEPTH), "q4_k"),
        "experts": nb.quantize(torch.randn(EXPERTS, OUTPUTS, DEPTH), "q4_k"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(processes):
        shard = {name: q[rank * len(q) // processes : (rank + 1) * len(q) // processes] for name, q in weights.items()}
        nb.save(folder / f"{rank}-of-{processes}.gguf", shard)
    x, ids = torch.randn(TOKENS, DEPTH), torch.randint(EXPERTS, (TOKENS, CHOSEN))
    results = nb.matmul(x, weights["dense"]), nb.expert_matmul(x, weights["experts"], ids)
    torch.save((x, ids, results), folder / "single.pt")


def from_all(part: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(part) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, part)
    return parts


def dense_layer(x: torch.Tensor, rows: nb.Tensor) -> torch.Tensor:
    """Rows of the weight are columns of the result. A split along the depth would change the order of the sums."""
    return torch.cat(from_all(nb.matmul(x, rows)), dim=-1)


def expert_layer(x: torch.Tensor, ids: torch.Tensor, experts: nb.Tensor) -> torch.Tensor:
    """Another process's expert is out of range here, which costs nothing. Each row is then taken from its owner."""
    own = nb.expert_matmul(x, experts, ids - distributed.get_rank() * len(experts), out_of_range="zero")
    return torch.stack(from_all(own)).take_along_dim((ids // len(experts))[None, :, :, None], dim=0)[0]


def run(folder: Path) -> None:
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    nb.set_num_threads(torch.get_num_threads())  # torchrun gives each process its share of the cores.
    shard = nb.load(folder / f"{rank}-of-{distributed.get_world_size()}.gguf")
    x, ids, expected = torch.load(folder / "single.pt")
    results = dense_layer(x, shard["dense"]), expert_layer(x, ids, shard["experts"])
    distributed.destroy_process_group()
    if not all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in zip(results, expected, strict=True)):
        sys.exit(f"process {rank}: the results differ from the single process's")
    held = f"{len(shard['dense'])} of {OUTPUTS} rows and {len(shard['experts'])} of {EXPERTS} experts"
    print(f"process {rank}: {held}, and the single process's bits\n", end="")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder, processes]:
            write(Path(folder), int(processes))
        case ["run", folder]:
            run(Path(folder))
        case _:
            sys.exit(__doc__)

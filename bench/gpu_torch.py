"""Times PyTorch's int4 kernel on a GPU as gpu.cpp times nybble, and prints a Markdown table."""

import statistics

import torch

SIDE, GROUP, COPIES, ROUNDS = 8192, 128, 16, 7


def microseconds(rows: int, weights: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    x = torch.randn(rows, SIDE, device="cuda", dtype=torch.bfloat16)

    def run() -> None:
        for packed, table in weights:
            torch.ops.aten._weight_int4pack_mm(x, packed, GROUP, table)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    times = []
    for _ in range(ROUNDS):
        events = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times.append(1e3 * events[0].elapsed_time(events[1]) / len(weights))
    return statistics.median(times)


def main() -> None:
    pairs = torch.randint(256, (SIDE, SIDE // 2), device="cuda", dtype=torch.uint8)
    packed = torch.ops.aten._convert_weight_to_int4pack(pairs, 8)
    table = torch.rand(SIDE // GROUP, SIDE, 2, device="cuda", dtype=torch.bfloat16)
    weights = [(packed.clone(), table.clone()) for _ in range(COPIES)]
    print(f"| Rows | PyTorch {torch.__version__}, int4 in groups of {GROUP} with bf16, us |\n|---|---|")
    for rows in [1, 4, 16, 64, 512]:
        print(f"| {rows} | {microseconds(rows, weights):.1f} |")


if __name__ == "__main__":
    main()

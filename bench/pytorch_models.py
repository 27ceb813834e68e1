"""Times whole models under transformers: quantized by nybble, in f32 and bf16, and in torch's int8 and torchao's int4.

Its arguments name the models to time. All run in this process, on torch's threads, in turns.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import quantize_ as torchao_quantize_

import nybble as nb
import nybble.torch
from nybble._cli.tables import print_table
from nybble._system.command import processor

ROUNDS = 5
PROMPT_TOKENS, NEW_TOKENS = 256, 16
SUBJECT = "nybble q4_k_m"


def two_layers_of_8b() -> Any:
    """Llama 3 8B's layers. The output layer has the share of the weights that it has there, and so has Q6_K."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_hidden_layers=2, vocab_size=8192)
    return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def smollm() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


def dynamic_int8(model: Any) -> None:
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)  # type: ignore[no-untyped-call]


def torchao_int4(model: Any) -> None:
    """torchao's kernel is for bf16. Its usual group of 128 does not divide SmolLM2's rows."""
    group_size = 128 if model.config.hidden_size % 128 == 0 else 64
    torchao_quantize_(model.to(torch.bfloat16), PrototypeInt4WeightOnlyConfig(group_size, set_inductor_config=False))


MODELS = {"8b-layers": two_layers_of_8b, "135m": smollm}
VARIANTS: dict[str, Callable[[Any], object]] = {
    **{f"nybble {type}": partial(nybble.torch.quantize_, type=type, method="fast") for type in ("q4_k_m", "q8_0")},
    "f32": lambda model: None,
    "bf16": lambda model: model.to(torch.bfloat16),
    "dynamic int8": dynamic_int8,
    "torchao int4": torchao_int4,
}


def rates(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Tokens per second, generated and read."""
    start = time.perf_counter()
    model.generate(ids[:, :1], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    middle = time.perf_counter()
    model(ids)
    return NEW_TOKENS / (middle - start), ids.shape[1] / (time.perf_counter() - middle)


def measure(original: Any) -> None:
    ids = torch.randint(original.config.vocab_size, (1, PROMPT_TOKENS))
    models, wanted = {}, original(ids[:, :8]).logits.double().flatten()
    for name, change in VARIANTS.items():
        change(model := copy.deepcopy(original))
        models[name] = model
        rates(model, ids[:, :8])
    cosines = {
        name: torch.cosine_similarity(model(ids[:, :8]).logits.double().flatten(), wanted, 0)
        for name, model in models.items()
    }
    rounds = [{name: rates(model, ids) for name, model in models.items()} for _ in range(ROUNDS)]

    def cells(name: str, kind: int) -> list[str]:
        rate = statistics.median(each[name][kind] for each in rounds)
        lead = statistics.median(each[SUBJECT][kind] / each[name][kind] for each in rounds)
        return [f"{rate:.1f}", f"{lead:.2f}"]

    headers = ("", "generated/s", "q4_k_m's lead", "read/s", "q4_k_m's lead", "cosine to f32's logits")
    print_table(headers, ([name, *cells(name, 0), *cells(name, 1), f"{cosines[name]:.4f}"] for name in models), headers)


def main(names: list[str]) -> None:
    print(f"{processor()} ({nb.instruction_set()}), {torch.get_num_threads()} threads, torch {torch.__version__}")
    torch.manual_seed(0)
    for name in names or MODELS:
        print(f"\n{name}", flush=True)
        with torch.no_grad():
            measure(MODELS[name]().eval())


if __name__ == "__main__":
    main(sys.argv[1:])

"""Times `--calibrate` on two random layers of Llama 3 8B's size, and finds its peak memory for each moment."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import nybble as nb
from quality import write_texts

VOCABULARY = 4096
"""So small a one leaves the output layer no larger a share of two layers than it has of the whole model."""


def save_model(folder: Path, text: Path, width: int, feed_forward: int) -> None:
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.train(
        [str(text)], trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<|end|>"], initial_alphabet=alphabet)
    )
    library: Any = transformers
    library.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": feed_forward, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    torch.manual_seed(0)
    model = library.LlamaForCausalLM(library.LlamaConfig(**sizes, **heads, bos_token_id=0, eos_token_id=0))
    model.bfloat16().save_pretrained(folder)


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="NLTK's folder of corpora")
    parser.add_argument("folder", type=Path, help="for the model and its file")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--feed-forward", type=int, default=14336)
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    write_texts(arguments.corpora, folder)
    text, model = folder / "calibration.txt", folder / "model"
    with ProcessPoolExecutor(1, get_context("spawn")) as other:  # Its memory must not count as this process's.
        other.submit(save_model, model, text, arguments.width, arguments.feed_forward).result()

    import_module("transformers.models.llama.modeling_llama")  # The libraries' code is no part of the growth.
    before, start = peak_bytes(), time.process_time()
    nb.convert(model, folder / "model.gguf", "q4_k_m", calibrate=text, overwrite=True)
    growth = peak_bytes() - before
    print(
        f"{time.process_time() - start:.0f} processor-seconds; memory grew by {growth / 1e9:.2f} GB from "
        f"{before / 1e9:.2f} GB, which is {growth / arguments.feed_forward**2:.1f} bytes a moment"
    )


if __name__ == "__main__":
    main()

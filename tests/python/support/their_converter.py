"""Runs llama.cpp's converter on several checkpoints in one process, since importing it takes seconds.

It knows a tokenizer only by the hash of a published one. So it writes a vocabulary only with --vocab-only, and then
takes the pre-tokenizer's name from `pre` in config.json.
"""

import json
import subprocess
import sys


def convert_all(source, jobs):
    """Each job is the converter's arguments. It brings its own gguf package, so it needs a process of its own."""
    arguments = json.dumps([[str(each) for each in job] for job in jobs])
    result = subprocess.run([sys.executable, __file__, source, arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]


if __name__ == "__main__":
    source, jobs = sys.argv[1], json.loads(sys.argv[2])
    sys.dont_write_bytecode = True
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    prepare = TextModel.prepare_metadata

    def prepare_without_vocabulary(model, vocab_only):
        if not vocab_only:
            model.set_vocab = lambda: None
        prepare(model, vocab_only)

    TextModel.prepare_metadata = prepare_without_vocabulary
    TextModel.get_vocab_base_pre = lambda model, tokenizer: model.hparams["pre"]
    for job in jobs:
        sys.argv[1:] = job
        convert_hf_to_gguf.main()

"""Has llama.cpp's converter write the vocabulary of each folder that is given, as `theirs.gguf` in that folder.

`python their_vocabularies.py SOURCE FOLDER...` is a program of its own because the converter brings its own release of
the gguf package. The converter knows a pre-tokenizer only by the hash of a published vocabulary, so each folder's
config.json names it in `pre`.
"""

import sys

if __name__ == "__main__":
    source, *folders = sys.argv[1:]
    sys.dont_write_bytecode = True
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda model, tokenizer: model.hparams["pre"]
    for folder in folders:
        sys.argv[1:] = [folder, "--vocab-only", "--outtype", "f16", "--outfile", f"{folder}/theirs.gguf"]
        convert_hf_to_gguf.main()

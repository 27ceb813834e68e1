"""A transformers tokenizer built from a GGUF file's standard keys."""

import os
from typing import Any

import numpy as np
from gguf import Keys, TokenType
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import nybble as nb
from nybble._conversion import limits
from nybble._conversion.fields import Fields
from nybble._conversion.tokenizer import byte_level, sentencepiece
from nybble._conversion.tokenizer.definition import check_merges, check_tokens
from nybble._conversion.tokenizer.special import FURTHER_END_KEYS, ROLE_KEYS, check_template_names

# Files from llama.cpp's converter name one end token. llama.cpp knows the others by their text.
_END_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>")
_SENTENCEPIECE_ROLES = {"unk": 0, "bos": 1, "eos": 2}
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)


def load_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerFast:
    """Loads the tokenizer and chat template of a GGUF file.

    Raises:
        OSError: The file cannot be read.
        ValueError: It has no tokenizer, or one of a kind that is not supported.
    """
    return tokenizer_of(Fields(nb.load(path).metadata, os.fspath(path)))


def tokenizer_of(metadata: Fields) -> PreTrainedTokenizerFast:
    kind = metadata.choice(Keys.Tokenizer.MODEL, byte_level.MODEL, sentencepiece.MODEL, required=True)
    if not (tokens := token_texts(metadata)):
        raise metadata.invalid(Keys.Tokenizer.LIST, "a list of strings")
    types = _token_types(metadata, len(tokens))
    roles = role_ids(metadata, len(tokens))
    if kind == byte_level.MODEL:
        pre_tokenizer = _named_pre_tokenizer(metadata)
        backend, adds_bos = _byte_level(metadata, tokens, pre_tokenizer), pre_tokenizer.adds_bos
    else:
        backend, adds_bos = _sentencepiece(metadata, tokens, types), True
    backend.add_tokens(
        [
            AddedToken(text, special=token_type in _SPECIAL_TYPES, normalized=False)
            for text, token_type in zip(tokens, types, strict=True)
            if token_type in (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
        ]
    )

    options: dict[str, Any] = {f"{role}_token": tokens[index] for role, index in roles.items()}
    if (context_key := f"{metadata.get('general.architecture')}.context_length") in metadata:
        options["model_max_length"] = metadata.count(context_key)
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        add_bos_token=metadata.flag(Keys.Tokenizer.ADD_BOS, adds_bos),
        add_eos_token=metadata.flag(Keys.Tokenizer.ADD_EOS, False),
        chat_template=_chat_templates(metadata),
        clean_up_tokenization_spaces=False,
        **options,
    )


def role_ids(metadata: Fields, size: int) -> dict[str, int]:
    """The ids of the bos, eos, unk and pad tokens, where the file has them. As in llama.cpp, an id must be in range."""
    kind = metadata.text(Keys.Tokenizer.MODEL) if Keys.Tokenizer.MODEL in metadata else None
    defaults = _SENTENCEPIECE_ROLES if kind == sentencepiece.MODEL else {}
    ids = {role: metadata.get(key, defaults.get(role)) for role, key in ROLE_KEYS.items()}
    return {role: index for role, index in ids.items() if type(index) is int and 0 <= index < size}


def end_token_ids(metadata: Fields) -> list[int]:
    """The tokens at which generation stops."""
    tokens = token_texts(metadata)
    types = _token_types(metadata, len(tokens))
    ids = [role_ids(metadata, len(tokens)).get("eos"), *(metadata.get(key) for key in FURTHER_END_KEYS)]
    ids += [index for index, text in enumerate(tokens) if text in _END_TEXTS and types[index] == TokenType.CONTROL]
    return list(dict.fromkeys(index for index in ids if type(index) is int and 0 <= index < limits.VOCABULARY))


def token_texts(metadata: Fields) -> list[str]:
    """There are none in a file without a tokenizer."""
    tokens = metadata.strings(Keys.Tokenizer.LIST) if Keys.Tokenizer.LIST in metadata else []
    check_tokens(tokens, metadata.origin)
    return tokens


def _per_token(metadata: Fields, key: str, size: int) -> NDArray[Any]:
    values = metadata.get(key)
    if not isinstance(values, np.ndarray) or values.shape != (size,):
        raise metadata.invalid(key, f"a number for each of the {size} tokens")
    return values


def _token_types(metadata: Fields, size: int) -> list[int]:
    if Keys.Tokenizer.TOKEN_TYPE not in metadata:
        return [TokenType.NORMAL] * size
    return list(_per_token(metadata, Keys.Tokenizer.TOKEN_TYPE, size).tolist())


def _named_pre_tokenizer(metadata: Fields) -> byte_level.PreTokenizer:
    by_name = {name: known for known in byte_level.PRE_TOKENIZERS for name in known.names}
    return by_name[metadata.choice(Keys.Tokenizer.PRE, *by_name, required=True)]


def _byte_level(metadata: Fields, tokens: list[str], pre_tokenizer: byte_level.PreTokenizer) -> Tokenizer:
    vocabulary = {text: index for index, text in enumerate(tokens)}
    merges = [merge.partition(" ")[::2] for merge in metadata.strings(Keys.Tokenizer.MERGES)]
    check_merges(merges, vocabulary, metadata.origin)
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre_tokenizer.ignore_merges))
    if metadata.flag(byte_level.NFC_KEY, pre_tokenizer.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Fields, tokens: list[str], types: list[int]) -> Tokenizer:
    has_scores = Keys.Tokenizer.SCORES in metadata  # Without them, GGUF takes all tokens as equally likely.
    scores = _per_token(metadata, Keys.Tokenizer.SCORES, len(tokens)).tolist() if has_scores else [0] * len(tokens)
    ordinary = {
        text: score for text, score, kind in zip(tokens, scores, types, strict=True) if kind == TokenType.NORMAL
    }
    # Among equal scores, which runs of spaces have, SentencePiece merges leftmost first: the left part grows.
    merges = sorted(
        sentencepiece.spellings(ordinary, metadata.origin), key=lambda pair: (-ordinary["".join(pair)], -len(pair[0]))
    )
    backend = Tokenizer(models.BPE({text: index for index, text in enumerate(tokens)}, merges, byte_fallback=True))

    space = sentencepiece.SPACE
    decoding = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    if not metadata.flag(Keys.Tokenizer.ADD_PREFIX, True):
        backend.normalizer = normalizers.Replace(" ", space)
    else:
        decoding.append(decoders.Strip(" ", left=1))
        if sentencepiece.PREPEND_SCHEME_KEY in metadata:
            scheme = metadata.choice(sentencepiece.PREPEND_SCHEME_KEY, "always", "first", "never")
            backend.pre_tokenizer = pre_tokenizers.Metaspace(space, scheme, split=False)
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _chat_templates(metadata: Fields) -> str | dict[str, str] | None:
    default = metadata.text(Keys.Tokenizer.CHAT_TEMPLATE) if Keys.Tokenizer.CHAT_TEMPLATE in metadata else None
    if Keys.Tokenizer.CHAT_TEMPLATES not in metadata:
        return default
    names = metadata.strings(Keys.Tokenizer.CHAT_TEMPLATES)
    check_template_names(names, metadata.origin)
    named = {name: metadata.text(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)) for name in names}
    return named if default is None else {"default": default, **named}

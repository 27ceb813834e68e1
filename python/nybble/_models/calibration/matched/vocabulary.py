"""The original's tokenizer, since the file's may be of a kind that nybble does not read."""

import json
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from nybble._models.calibration.matched.original import Original, failing_as
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.locate import VOCABULARY_FILES
from nybble._models.conversion.tokenizer import byte_level, stored
from nybble._models.conversion.tokenizer.templates import chat_template_keys
from nybble.torch._vocabulary import Vocabulary


class OriginalVocabulary(Vocabulary):
    """It has what a file's vocabulary has, and takes the pipeline from transformers as it is."""

    def __init__(self, original: Original) -> None:
        folder = original.folder
        if not (folder / "tokenizer.json").exists():
            for name in VOCABULARY_FILES:
                original.fetch([name])
            if not any((folder / name).exists() for name in VOCABULARY_FILES):  # transformers would make an empty one.
                raise FileNotFoundError(f"{original.name} has no tokenizer.json, nor any other file of a tokenizer")
        with failing_as(f"transformers cannot read the tokenizer of {original.name}"):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._definition = tokenizer.backend_tokenizer.to_str()
        _check_model(json.loads(self._definition)["model"], original)
        backend = Tokenizer.from_str(self._definition)
        backend.no_padding()
        templates = chat_template_keys(folder, Fields.read(folder / "tokenizer_config.json", optional=True))
        self.metadata, self.extras = Fields(templates, original.name), Fields({}, original.name)
        self.family = byte_level.MODEL if "ByteLevel" in repr(backend.decoder) else ""
        texts = {index: text for text, index in backend.get_vocab().items()}
        self.tokens = [texts.get(index, "") for index in range(max(texts, default=-1) + 1)]
        self.types = [TokenType.NORMAL] * len(self.tokens)
        self.added = backend.get_added_tokens_decoder()
        roles = {role: getattr(tokenizer, f"{role}_token_id") for role in stored.ROLE_KEYS}
        self.roles = {role: index for role, index in roles.items() if index is not None}
        example = backend.encode("a")
        if not (own := [place for place, is_added in enumerate(example.special_tokens_mask) if not is_added]):
            raise ValueError(f"the tokenizer of {original.name} gives no token for the letter a")
        self.before, self.after = example.ids[: own[0]], example.ids[own[-1] + 1 :]

    def pipeline(self, hidden: Collection[int] = (), aliases: Mapping[str, int] | None = None) -> Tokenizer:
        """A hidden token gets a text that no other contains, or its alias, and keeps its id."""
        definition = json.loads(self._definition) | dict.fromkeys(("post_processor", "padding", "truncation"))
        secret, model = secrets.token_hex(16), definition["model"]
        new = {self.tokens[index]: f"\0{secret}{index}\0" for index in hidden}
        new |= {self.tokens[index]: alias for alias, index in (aliases or {}).items()}
        for token in definition["added_tokens"]:
            token["content"] = new.get(token["content"], token["content"])
        if isinstance(model["vocab"], list):  # Unigram lists each text with its score.
            model["vocab"] = [(new.get(text, text), score) for text, score in model["vocab"]]
        else:
            model["vocab"] = {new.get(text, text): index for text, index in model["vocab"].items()}
        if model.get("unk_token") in new:
            model["unk_token"] = new[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if new.keys().isdisjoint((*pair, "".join(pair)))]
        return Tokenizer.from_str(json.dumps(definition))


def _check_model(model: Mapping[str, Any], original: Original) -> None:
    """transformers takes a vocab.txt or a merges.txt in which it finds nothing, as after a download that failed."""
    if model["type"] == "WordPiece" and model["unk_token"] not in model["vocab"]:
        raise ValueError(
            f"the vocabulary of {original.name} lacks its unk_token {model['unk_token']!r}; "
            "vocab.txt or tokenizer.json may be damaged"
        )
    is_from_list = (original.folder / "merges.txt").exists() and not (original.folder / "tokenizer.json").exists()
    if is_from_list and model.get("merges") == []:
        raise ValueError(f"{original.folder / 'merges.txt'} has no merges; expected a pair of tokens on each line")

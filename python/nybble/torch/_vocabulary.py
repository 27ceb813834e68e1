"""A GGUF file's vocabulary, and the pipeline of the tokenizers library that does with it what llama.cpp does."""

from collections.abc import Collection, Mapping

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import byte_level, sentencepiece, stored, wordpiece
from nybble._models.conversion.tokenizer.definition import check_merges
from nybble._models.conversion.tokenizer.description import EXTRAS_KEY
from nybble._models.conversion.tokenizer.pre_tokenizers import BY_NAME, PreTokenizer

_SPELLING_TYPES = (TokenType.NORMAL, TokenType.BYTE)
"""The types of the tokens in which ordinary text is spelled."""


class Vocabulary:
    def __init__(self, metadata: Fields) -> None:
        self.metadata = metadata
        families = (byte_level.MODEL, sentencepiece.MODEL, wordpiece.MODEL)
        self.family = metadata.choice(Keys.Tokenizer.MODEL, *families, required=True)
        self.tokens = stored.token_texts(metadata)
        if not self.tokens:
            raise metadata.invalid(Keys.Tokenizer.LIST, "a list of strings")
        self.types = stored.token_types(metadata, len(self.tokens))
        if self.family == wordpiece.MODEL:
            # llama.cpp's converter marks added words as it does the ordinary ones.
            marked = (TokenType.NORMAL,) if EXTRAS_KEY in metadata else (TokenType.NORMAL, TokenType.USER_DEFINED)
            self.tokens = [
                wordpiece.original_text(text) if kind in marked else text
                for text, kind in zip(self.tokens, self.types, strict=True)
            ]
        self.extras = stored.extras_of(metadata)
        self.roles = stored.role_ids(metadata, len(self.tokens))
        self.added = self._added_tokens()
        # A filler has no text: an id that is not in the vocabulary decodes to nothing, as it does in llama.cpp.
        self._ids = {
            text: index
            for index, text in enumerate(self.tokens)
            if self.types[index] in _SPELLING_TYPES or index in self.added
        }
        self._splitter = self._named_pre_tokenizer() if self.family == byte_level.MODEL else None
        if self.family == wordpiece.MODEL:  # llama.cpp adds these two whatever the file says.
            self._merges, self.before, self.after = [], [self._role("bos")], [self._role("sep")]
            return
        self._merges = self._stored_merges() if self._splitter else self._sentencepiece_merges()
        adds_bos = metadata.flag(Keys.Tokenizer.ADD_BOS, self._splitter is None or self._splitter.adds_bos)
        following = stored.id_list(self.extras, "after_bos", len(self.tokens))
        if len(following) >= limits.LEADING_TOKENS:
            raise self.extras.invalid("after_bos", f"fewer than {limits.LEADING_TOKENS} ids")
        self.before = [self._role("bos"), *following] if adds_bos else []
        self.after = [self._role("eos")] if metadata.flag(Keys.Tokenizer.ADD_EOS, False) else []

    def pipeline(self, hidden: Collection[int] = (), aliases: Mapping[str, int] | None = None) -> Tokenizer:
        """Builds a pipeline that adds no token before or after a text.

        Args:
            hidden: Added tokens that are not to be matched, so that their text is spelled like any other.
            aliases: Other texts for hidden tokens. Each is matched as its token would be, and gives that token's id
                plus the number of tokens.
        """
        gone = {self.tokens[index] for index in hidden if self.types[index] not in _SPELLING_TYPES}
        ids = {text: index for text, index in self._ids.items() if text not in gone}
        merges = [pair for pair in self._merges if gone.isdisjoint((*pair, "".join(pair)))] if gone else self._merges
        added = [token for index, token in self.added.items() if index not in hidden]
        for text, index in (aliases or {}).items():
            ids[text], token = len(self.tokens) + index, self.added[index]
            added.append(AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized))
        if self._splitter:
            backend = Tokenizer(models.BPE(ids, merges, ignore_merges=self._splitter.ignore_merges))
            self._complete_byte_level(backend, self._splitter)
        elif self.family == wordpiece.MODEL:
            backend = self._wordpiece(ids)
        else:
            backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
            self._complete_sentencepiece(backend)
        backend.add_tokens(added)
        return backend

    def _added_tokens(self) -> dict[int, AddedToken]:
        added, special, normalized, lstrip, rstrip = (
            set(stored.id_list(self.extras, key, len(self.tokens)))
            for key in ("added", "special", "normalized", "lstrip", "rstrip")
        )
        # llama.cpp has no key for tokens that swallow the spaces beside them, and knows two models' by the file's name.
        is_foreign = EXTRAS_KEY not in self.metadata and Keys.General.NAME in self.metadata
        name = str(self.metadata.get(Keys.General.NAME)).lower() if is_foreign else ""
        is_phi3 = "phi-3" in name or "phi3" in name
        return {
            index: AddedToken(
                text,
                special=(kind in stored.SPECIAL_TYPES) != (index in special),
                normalized=index in normalized,
                lstrip=index in lstrip or ("modern-bert" in name and text == "[MASK]"),
                rstrip=index in rstrip or (is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")),
            )
            for index, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if text and (kind in stored.ADDED_TYPES or index in added)
        }

    def _role(self, role: str) -> int:
        if role not in self.roles:
            raise self.metadata.invalid(stored.ROLE_KEYS[role], "the id of a token, which this tokenizer needs")
        return self.roles[role]

    def _named_pre_tokenizer(self) -> PreTokenizer:
        return BY_NAME[self.metadata.choice(Keys.Tokenizer.PRE, *BY_NAME, required=True)]

    def _stored_merges(self) -> list[tuple[str, str]]:
        """Reads the file's merges. If one is listed twice, its first place counts, as in llama.cpp."""
        merges = [merge.partition(" ")[::2] for merge in dict.fromkeys(self.metadata.strings(Keys.Tokenizer.MERGES))]
        check_merges(merges, self._ids, self.metadata.origin)
        return merges

    def _sentencepiece_merges(self) -> list[tuple[str, str]]:
        metadata, size = self.metadata, len(self.tokens)
        has_scores = Keys.Tokenizer.SCORES in metadata  # Without them, GGUF takes all tokens as equally likely.
        scores = stored.per_token(metadata, Keys.Tokenizer.SCORES, size).tolist() if has_scores else [0] * size
        if EXTRAS_KEY in metadata and Keys.Tokenizer.MERGES in metadata:  # They settle what the scores leave open.
            merges = [merge.partition(" ")[::2] for merge in metadata.strings(Keys.Tokenizer.MERGES)]
            if sentencepiece.scores_of(merges, self.tokens) == scores:
                return self._stored_merges()
        return sentencepiece.implied_merges(self.tokens, self.types, scores, metadata.origin)

    def _complete_byte_level(self, backend: Tokenizer, splitter: PreTokenizer) -> None:
        self.metadata.choice(sentencepiece.PREPEND_SCHEME_KEY, "never")
        if self.metadata.flag(byte_level.NFC_KEY, splitter.nfc):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        texts = {
            backend.normalizer.normalize_str(token.content)
            if token.normalized and backend.normalizer
            else token.content
            for token in self._literal_tokens()
        }
        # The longest go first, so that what one becomes is not taken for another.
        misread = sorted(filter(byte_level.is_misread, texts), key=lambda text: (-len(text), text))
        decoding = [*(_whole(text, byte_level.spell_bytes(text.encode())) for text in misread), decoders.ByteLevel()]
        if self.metadata.flag(Keys.Tokenizer.ADD_PREFIX, False):  # In this family, llama.cpp only takes it off.
            decoding.append(decoders.Strip(" ", left=1))
        backend.decoder = decoders.Sequence(decoding) if decoding[1:] else decoding[0]

    def _complete_sentencepiece(self, backend: Tokenizer) -> None:
        metadata, space = self.metadata, sentencepiece.SPACE
        prefix = metadata.flag(Keys.Tokenizer.ADD_PREFIX, True)
        if sentencepiece.PREPEND_SCHEME_KEY in metadata:
            scheme = metadata.choice(sentencepiece.PREPEND_SCHEME_KEY, "always", "first", "never")
            prefix = prefix and scheme != "never"
            backend.pre_tokenizer = pre_tokenizers.Metaspace(space, scheme if prefix else "never", split=False)
        else:
            steps = [normalizers.Prepend(space)] if prefix else []
            backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", space)])
        literal = [token.content for token in self._literal_tokens() if not (token.normalized and backend.normalizer)]
        restore = [_whole(text.replace(space, " "), text) for text in literal if space in text]
        decoding = [decoders.Replace(space, " "), *restore, decoders.ByteFallback(), decoders.Fuse()]
        if self.extras.flag("strips_prefix", prefix):
            decoding.append(decoders.Strip(" ", left=1))
        backend.decoder = decoders.Sequence(decoding)

    def _wordpiece(self, ids: dict[str, int]) -> Tokenizer:
        unknown = self.tokens[self._role("unk")]
        longest = self.extras.count(wordpiece.LONGEST_WORD, wordpiece.USUAL_LONGEST_WORD)
        ids[unknown] = self._role("unk")  # Even where it is hidden, it stands for a word that has no spelling.
        backend = Tokenizer(models.WordPiece(ids, unk_token=unknown, max_input_chars_per_word=longest))
        lowercase = self.metadata.flag(wordpiece.LOWERCASE_KEY, True)
        strips_accents = self.metadata.flag(wordpiece.STRIP_ACCENTS_KEY, lowercase)
        backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips_accents)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece(wordpiece.CONTINUES)
        return backend

    def _literal_tokens(self) -> list[AddedToken]:
        """The tokens that stand for their own text, which tokenizers would decode like any other."""
        return [token for index, token in self.added.items() if self.types[index] in stored.ADDED_TYPES]


def _whole(token: str, replacement: str) -> decoders.Decoder:
    """Replaces one token, and leaves alone the others that contain its text."""
    escaped = "".join(rf"\x{{{ord(character):x}}}" for character in token)
    return decoders.Replace(Regex(rf"\A{escaped}\z"), replacement)

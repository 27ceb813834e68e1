"""The most that a model's files may claim or hold, each far above what real models need. docs/limits.md lists them."""

LAYERS = 1 << 10
EXPERTS = 1 << 12
HEADS = 1 << 10
HEAD_SIZE = 1 << 12
WIDTH = 1 << 18
"""The width of the residual stream, and of a feed-forward layer."""
CONTEXT = 1 << 30
VOCABULARY = 1 << 20
TOKEN_CHARACTERS = 1 << 10
SPELLING_CHARACTERS = 1 << 24
"""The characters in all the merges that a SentencePiece or Tekken vocabulary implies, which far exceed its own."""
LEADING_TOKENS = 1 << 3
"""The tokens that a tokenizer puts before every text."""
CHAT_TEMPLATES = 1 << 6
SHARDS = 1 << 12
NESTING = 32
SCALE = 1e18
"""The size of a quantized checkpoint's scale or level. A weight, which may be the product of two, then fits f32."""

SETTINGS_BYTES = 4 << 20
"""The size of config.json, of each other small file of settings, and of a chat template."""
CARD_HEADER_BYTES = 256 << 10
"""The size of the YAML at the top of a model card. A longer one is left out."""
CARD_SOURCES = 1 << 10
"""How many of a card's base models, and of its data sets, are kept."""
TOKENIZER_BYTES = 64 << 20
"""The size of tokenizer.json, and of tokenizer_config.json, which lists the added tokens."""
TENSOR_LIST_BYTES = 16 << 20
"""The size of an index of shards, and of a safetensors header."""
TEXT_BYTES = 256 << 20
SET_BYTES = 1 << 30
SET_ROWS = 1 << 22
"""These two bound what is read of a data set: all of a JSON file, and the chosen row groups of a Parquet file."""
ROW_CHARACTERS = 1 << 24
CHAT_CHARACTERS = 1 << 19
"""The size of a chat with its tools and their calls, once the rest of it has been cut short."""

NAME_BYTES = 255
"""The length of a shard's name, and of a tensor's name in an importance file."""

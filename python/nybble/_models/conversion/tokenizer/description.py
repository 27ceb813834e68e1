"""The keys and notes that a conversion collects for a tokenizer."""

from dataclasses import dataclass, field
from typing import Any

EXTRAS_KEY = "nybble.tokenizer"
"""A JSON object with what transformers knows of a tokenizer and GGUF's standard keys cannot say.

It holds only differences from those keys, so that a change to one of them still takes effect.

| Member | Meaning |
|---|---|
| `named_tokens` | The id of `bos_token` and the like, or null for none, where the standard keys say otherwise |
| `extra_special_tokens` | The ids of the special tokens that are listed without a name |
| `added`, `special`, `normalized` | The ids for which this property is the opposite of what their type implies |
| `lstrip`, `rstrip` | The ids of the added tokens that swallow the spaces on that side |
| `after_bos` | The ids that follow the token that is put before every text, as GLM's `<sop>` does |
| `max_input_chars_per_word` | The longest word that WordPiece splits, if not 100 |
| `pair` | How two texts are joined: "A", "B" or a token's id, each with its type id |
| `strips_prefix` | Whether decoding takes a space off the start, where encoding does not mirror that |
| `not_ends` | Ids in the keys of end tokens at which the original does not stop |
| Others | The options of tokenizer_config.json that `settings.read_options` takes |
"""
CLEAN_SPACES_KEY = "tokenizer.ggml.clean_spaces"


@dataclass
class Description:
    keys: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """The members of `EXTRAS_KEY`."""
    roles: dict[str, int] = field(default_factory=dict)
    """The tokens that llama.cpp must have in a role, such as "unk", whichever the settings name."""
    notes: list[str] = field(default_factory=list)
    """Notes for the report, on where llama.cpp or transformers will still differ."""

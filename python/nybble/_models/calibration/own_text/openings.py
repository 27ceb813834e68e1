"""The starts that lead a model to write varied text. Left to itself, it keeps to the kinds that it knows best."""

import random
from collections.abc import Iterator
from itertools import count

from gguf import TokenType

from nybble._models.calibration.encoding import Encoder
from nybble.torch._chat import TemplateError, prompting

_PROSE = (
    *("Officials said on Tuesday that", "Chapter 1\n\nThe night", "Researchers have found that", "Last week I"),
    *('"Why did you come back?" she', "In 1847, the", "The company reported", "Abstract\n\nWe"),
    *("LONDON (AP) -", "He had not expected", "The match ended", "Ingredients\n\n-"),
    *("The court held that", "Once upon a time", "Patients with", "Q: How do I"),
    *("A new study suggests", "It was late in the autumn when", "The government has", "I bought this"),
    *("Theorem 2. Let", "The city lies", "My dear friend,\n\n", "| Year |"),
)
_CODE = (
    *("import os\nimport sys\n\n\nclass", "#include <vector>\n\n", "def parse(self, text):\n", "export function"),
    *("    def __init__(self,", "package main\n\nimport (", "from typing import Any\n\n\ndef", "public class"),
    *("#!/bin/sh\n", "use std::", "SELECT", '{\n  "name":', "<!DOCTYPE html>\n", "static int"),
)
_OTHER_LANGUAGES = (
    *("Die Regierung hat", "今天\uff0c我们", "El presidente", "Selon les"),
    *("Вчера в", "日本の", "A cidade de", "오늘은"),
)
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Write a short story about a stranger in a small town.",
    "A train covers 180 km in 2.5 hours. How long does it need for 450 km? Show your steps.",
    "Help me write an email that asks my landlord to fix the heating.",
    "What caused the fall of the Roman Empire?",
    "Why does my JavaScript promise never resolve? Give examples.",
    "Plan a three-day trip to Kyoto.",
    "Translate into French and German: The meeting has been moved to Thursday morning.",
    "Compare renting with buying a home.",
    "Write a poem about the sea.",
    "Solve x^2 - 5x + 6 = 0, and explain the method.",
)
# The kinds of the rows, in turn. A "word" is any one token, so that a long text does not repeat its openings.
_KINDS = (
    *("prose", "code", "chat", "prose", "word", "prose", "code", "prose"),
    *("chat", "prose", "code", "word", "prose", "chat", "prose", "other"),
)


class Openings:
    """No opening has more than `longest` tokens."""

    def __init__(self, encoder: Encoder, longest: int) -> None:
        self.notes: list[str] = []
        self._start = encoder.start or encoder.end  # A model with no start saw each text after the end of another.
        types, added, spelling = encoder.vocabulary.types, encoder.vocabulary.added, (TokenType.NORMAL, TokenType.BYTE)
        self._words = [index for index, kind in enumerate(types) if kind in spelling and index not in added]
        texts = {"prose": _PROSE, "code": _CODE, "other": _OTHER_LANGUAGES}
        self._by_kind = {kind: [(self._start + encoder.text(text))[:longest] for text in texts[kind]] for kind in texts}
        try:
            chats = [encoder.chat(prompting(request)) for request in _REQUESTS if encoder.has_template]
        except TemplateError as error:
            self.notes.append(f"the model's own text has no chats, since {error}")
            chats = []
        # A template's own system message may be long, so a chat loses its middle.
        self._by_kind["chat"] = [ids[: longest // 4] + ids[longest // 4 :][longest // 4 - longest :] for ids in chats]

    def of_row(self, row: int) -> Iterator[list[int]]:
        """The row's first opening, and one for each time that the model ends a text."""
        generator = random.Random(row)
        turn, place = divmod(row, len(_KINDS))
        kind = _KINDS[place]
        choices = self._by_kind.get(kind)
        earlier = turn * _KINDS.count(kind) + _KINDS[:place].count(kind)
        for number in count():
            if not choices:
                yield [*self._start, generator.choice(self._words)]
            else:
                yield generator.choice(choices) if number else choices[earlier % len(choices)]

"""A *case* is an input in JSON: a `kind`, and named `parts` such as files. Mutations change the values in the parts.

Changing bytes would almost never get past a parser, to the code that looks at what was parsed. So only a list
named `damage` asks for that, with edits for `harness.damaged`.
"""

import ast
import json
import math
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import nybble

_NUMBERS = (0, 1, -1, 2, 3, 4, 8, 16, 32, 255, 2**16, 2**20, 2**31, 2**32, 2**63, 10**30, 10**400)
_FLOATS = (0.0, 1.0, 1 + 1e-9, 4.0, 0.5, -0.5, 1e-320, 1.2e-38, 1e-6, 1e5, 1e19, 3e38, 1e300, math.inf, math.nan)
_TEXTS = ("", " ", "x", "0", "\n", "\0", "é", "▁", "²", "\ud800", "\udcff", "\x1b[2J", "..", "(", "{", "a" * 300)
_ODD = (None, True, False, [], [0], ["x"], [[]], [{}], [None], {}, {"x": 1}, *_NUMBERS, *_FLOATS, *_TEXTS)


def encoded(kind, parts):
    return json.dumps({"kind": kind, "parts": parts}).encode()


def decoded(data):
    """Gives the kind and the parts. libFuzzer starts with an empty input, which has neither."""
    case = json.loads(data) if data else {"kind": None, "parts": {}}
    return case["kind"], case["parts"]


class Mutator:
    """Draws new values from the seeds, and from the words in the readers' source, which has every key that they read.

    `sources` are glob patterns within the package. A part keeps its name, so no mutation chooses where a file goes.
    """

    def __init__(self, seeds, *sources):
        self._make_seeds, self._sources = seeds, sources

    def __call__(self, data, generator):
        # Most of a corpus is refused early, each input for a cause of its own, so mutations often start afresh.
        kind, parts = decoded(data if data and generator.random() < 0.6 else generator.choice(self._seeds))
        for _ in range(generator.choice((1, 1, 1, 2, 3))):
            self._change(parts, generator)
        return encoded(kind, parts)

    @cached_property
    def _seeds(self):
        return self._make_seeds()

    @cached_property
    def _words(self):
        paths = (path for pattern in self._sources for path in Path(nybble.__file__).parent.glob(pattern))
        nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return sorted(text for text in texts if " " not in text)

    @cached_property
    def _known(self):
        """The values that the seeds have under each key, and the members that they have in each object."""
        values, members = defaultdict(list), defaultdict(list)
        for seed in self._seeds:
            for owner, key, owner_key in _places(decoded(seed)[1]):
                values[key if isinstance(key, str) else (owner_key,)].append(owner[key])
                if isinstance(owner, dict):
                    members[owner_key].append((key, owner[key]))
        return values, members

    def _change(self, parts, generator):
        owner, key, owner_key = parts, generator.choice(list(parts)), None
        # Going down at random keeps a long list from taking all the mutations.
        while key != "damage" and isinstance(owner[key], dict | list) and owner[key] and generator.random() < 0.9:
            owner, owner_key = owner[key], key if isinstance(key, str) else (owner_key,)
            key = generator.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
        if key == "damage":
            owner[key] = [*owner[key][-3:], _edit(generator)] if isinstance(owner[key], list) else []
            return
        values, members = self._known
        old, choose = owner[key], generator.choice

        def new(like):
            near = (*_NUMBERS, *_FLOATS) if type(old) in (int, float) else _ODD
            return _copy(choose(choose((_ODD, near, self._words, like or _ODD, like or near))))

        alike = values.get(key if isinstance(key, str) else (owner_key,))
        action = choose(("replace", "replace", "nudge", "nudge", "everywhere", "remove", "add", "add", "move"))
        if action == "nudge":
            owner[key] = _nudged(old, generator)
        elif action == "everywhere" and type(old) in (int, str):  # Sizes and tokens must change together to be read.
            replaced = _replaced(list(parts.values()), old, _nudged(old, generator))
            parts.update(zip(list(parts), replaced, strict=True))
        elif action in ("replace", "everywhere") or owner is parts:
            owner[key] = new(alike)
        elif action == "remove":
            del owner[key]
        elif isinstance(owner, list):
            item = owner.pop(key) if action == "move" else choose((_copy(old), new(alike)))
            owner.insert(generator.randrange(len(owner) + 1), item)
        elif action == "move":
            stem, dot, _ = key.rpartition(".")
            name = choose((_nudged(key, generator), stem + dot + choose(self._words)))
            owner[name] = choose((owner.pop, owner.get))(key)
            owner[name] = _copy(owner[name])
        elif members.get(owner_key) and generator.random() < 0.5:
            name, value = choose(members[owner_key])
            owner[name] = _copy(value)
        else:
            owner[name] = new(values.get(name := choose(self._words)))


def _places(value, value_key=None):
    """Yields each container with each of its keys, and the key under which the container itself stands."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key, value_key
        yield from _places(value[key], key if isinstance(key, str) else (value_key,))


def _edit(generator):
    """Most edits keep the length, since a binary file's offsets would all be wrong otherwise."""
    count, added = generator.choice((*6 * [(1, 1)], (4, 4), (0, 1), (1, 0), (1 << 16, 0)))
    new = [generator.choice((0, 1, 127, 255, generator.randrange(256))) for _ in range(added)]
    return [generator.randrange(1 << 16), count, new]


def _copy(value):
    return json.loads(json.dumps(value))


def _nudged(value, generator):
    choose = generator.choice
    match value:
        case bool():
            return not value
        case int():
            return choose((value + 1, value - 1, value * 2, value // 2, -value, generator.randrange(1 << 12)))
        case float():
            return choose((value * 2, value / 2, -value, *_FLOATS))
        case str():
            start, end = sorted(generator.randrange(len(value) + 1) for _ in range(2))
            piece = choose(_TEXTS)
            return choose((value[:start] + value[end:], value[:end] + value[start:], value[:end] + piece + value[end:]))
    return choose(([value], json.dumps(value), value * 2 if isinstance(value, list) else None))


def _replaced(value, old, new):
    if isinstance(value, dict):
        return {_replaced(key, old, new): _replaced(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_replaced(each, old, new) for each in value]
    return new if type(value) is type(old) and value == old else value

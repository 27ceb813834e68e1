"""The data sets that calibration reads, and the work that it saves to resume from.

A set is refused by name, or gives the same documents in every form. Saved work is used only as far as it is intact.
"""

import gzip
import json
from contextlib import closing
from functools import cache

import numpy as np
import pyarrow.parquet
import torch
from gguf.vocab import bytes_to_unicode

import nybble as nb
from nybble._models.calibration import sets
from nybble._models.calibration.resuming import SavedWork
from nybble._models.calibration.sets.choice import Choice
from nybble._models.calibration.sets.documents import document_of
from nybble._models.calibration.text import _check_characters
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.work_folder import Folder
from nybble.torch._markers import PlainText
from nybble.torch._vocabulary import Vocabulary
from readers import cases
from readers.harness import Skipped, building, damaged, refusals_name

_MARKER = "<|turn|>"
_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
_MESSAGES = [
    {"role": "user", "content": f"café {_MARKER}"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "2", "name": "add"},
]
_SETS = (
    [{"id": 1, "text": "One\nline \u2028🦙"}, {"id": 2, "text": None}, {"id": 3, "text": '{"text": "x"}'}],
    [{"messages": _MESSAGES, "tools": [{"name": "add", "parameters": {"type": "object"}}]}],
    [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}], "system": "Be brief."}],
    [{"messages": [{"role": "user", "content": [{"type": "text", "text": "In parts"}]}]}],
    [{"prompt": "A", "completion": "B"}, {"prompt": "C", "completion": ""}],
    [{"instruction": "Add", "input": "1 1", "output": "2"}],
)
_FORMS = (
    {"name": "set.jsonl", "layout": "lines", "encoding": "utf-8", "line end": "\n", "indent": None, "gzip": False},
    {"name": "set.txt", "layout": "array", "encoding": "utf-16", "line end": "\r\n", "indent": 2, "gzip": False},
    {"name": "set.json.gz", "layout": "lines", "encoding": "utf-8-sig", "line end": "\r", "indent": 1, "gzip": True},
    {"name": "set.parquet", "layout": "parquet", "compression": "none", "rows in a group": 2},
    {"name": "set", "layout": "parquet", "compression": "zstd", "rows in a group": 9},
)
_STAGES = ("text", "harms")
_BLOCKS = 3
_RECORDS = ("about", *_STAGES, *(f"{kind}-{index}" for kind in ("block", "streams") for index in range(_BLOCKS)))


def seeds():
    found = [cases.encoded("set", {"rows": rows, "form": form, "damage": []}) for rows in _SETS for form in _FORMS]
    values = [1.5, "text", None, {"tuple": [{"tensor": ["bfloat16", [2, 3]]}, {"array": [4]}]}, [{"quantized": "q4_0"}]]
    for name, other in (("about", "about"), ("block-1", "block-1"), ("streams-2", "streams-1"), ("text", "harms")):
        changes = [{"record": name, "from": other, "damage": []}]
        found.append(cases.encoded("work", {"values": values, "changes": changes}))
    return found


mutate = cases.Mutator(seeds, "_models/calibration/sets/*.py")


def check(data, folder):
    kind, parts = cases.decoded(data)
    if kind is None:
        raise Skipped
    _check_set(parts, folder) if kind == "set" else _check_work(parts, folder)


def _written(rows, form):
    """A set's bytes, and its rows as that form holds them."""
    for key in ("name", "layout", "encoding", "line end"):
        if key in form and form[key] not in [each.get(key) for each in _FORMS]:
            raise ValueError("no such form is written")
    if form["layout"] == "parquet":
        table, sink = pyarrow.Table.from_pylist(rows), pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(table, sink, form["rows in a group"], compression=form["compression"])
        return sink.getvalue().to_pybytes(), table.to_pylist()
    values, indent = rows if form["layout"] == "lines" else [rows], {1: 1, 2: 2}.get(form["indent"])
    text = "".join(json.dumps(each, indent=indent, ensure_ascii=bool(indent)) + "\n" for each in values)
    content = text.replace("\n", form["line end"]).encode(form["encoding"])
    return gzip.compress(content, mtime=0) if form["gzip"] else content, rows


def _check_set(parts, folder):
    with building():
        whole, rows = _written(list(parts["rows"]), parts["form"])
        (path := folder / parts["form"]["name"]).write_bytes(content := damaged(whole, parts["damage"]))
    is_intact = content == whole and rows and all(isinstance(row, dict) and row for row in rows)
    try:
        with refusals_name(path):
            documents = sets.read(path, Choice(512, True))
    except Skipped:
        assert not (is_intact and _contents(rows)), "the rows are refused only in this form"
        raise
    if is_intact:
        assert repr([each.content for each in documents]) == repr(_contents(rows))
        if all(row.keys() <= {"id", "text"} for row in rows):
            assert [each.content for each in documents] == [
                row["text"] for row in rows if (row.get("text") or "").strip()
            ]
    for chat in (each.content for each in documents if not isinstance(each, str) and isinstance(each.content, dict)):
        _check_chat(chat)


def _contents(rows):
    """What the rows hold if they come without a file, or None if one is refused."""
    try:
        return [document.content for row in rows if (document := document_of(row, ""))]
    except ValueError:
        return None


def _check_chat(chat):
    """Its only markers are those of the template, whatever the messages say."""
    for message in chat["conversation"]:
        assert message["role"] in ("system", "user", "assistant", "tool")
        assert isinstance(message["content"], str)
    with refusals_name("half of a character"):
        _check_characters(chat)

    def render(chat):
        return "".join(f"{_MARKER}{each}" for each in chat["conversation"]) + str(chat.get("tools"))

    assert _plain_text().encode_chat(chat, render).count(0) == len(chat["conversation"])


@cache
def _plain_text():
    tokens = [_MARKER, *bytes_to_unicode().values()]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": [], "token_type": np.array([3] + [1] * 256)}
    return PlainText(Vocabulary(Fields({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "")))


def _value(described):
    """A value of any of the kinds that are saved."""
    match described:
        case {"tensor": [dtype, shape]} if 0 <= np.prod(shape, dtype=object) < 1000:
            return torch.arange(int(np.prod(shape))).reshape(shape).to(getattr(torch, dtype)).clone()
        case {"array": shape} if 0 <= np.prod(shape, dtype=object) < 1000:
            return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        case {"quantized": format}:
            return Scaled(nb.quantize(np.eye(2, 32, dtype=np.float32), format), np.ones(1, np.float32))
        case {"tuple": list(members)}:
            return tuple(map(_value, members))
        case dict():
            return {key: _value(each) for key, each in described.items()}
    return list(map(_value, described)) if isinstance(described, list) else described


def _shown(value):
    """A text that is the same only for the same value."""
    match value:
        case torch.Tensor() | np.ndarray():
            return f"{value.dtype} {value.shape} {value.tolist()}"
        case Scaled():
            return f"{value.stored} {value.stored.tobytes()} {_shown(value.scale)}"
        case list() | tuple() | dict():
            return f"{type(value)} {[*map(_shown, value.items() if isinstance(value, dict) else value)]}"
    return repr(value)


def _check_work(parts, folder):
    with building():
        values = list(map(_value, parts["values"]))

    def taken_up(records):
        work = SavedWork(records)
        work.take_up({"model": "one"}, _STAGES, _BLOCKS, lambda note: None)
        return work

    with closing(Folder(folder / "work")) as records:
        work = taken_up(records)
        for name in _STAGES:
            work.save(name, [name, *values])
        for index in range(_BLOCKS):
            work.save_block([f"block-{index}", *values], [f"streams-{index}", *values])
    paths = {name: folder / "work" / f"{name}.nybble" for name in _RECORDS}
    saved = {name: path.read_bytes() for name, path in paths.items() if path.exists()}
    with building():
        for each in parts["changes"]:
            path = paths[each["record"]]
            path.write_bytes(damaged(saved[each["from"]], each["damage"])) if each["from"] else path.unlink()
    intact = {name for name, content in saved.items() if paths[name].exists() and paths[name].read_bytes() == content}

    with closing(Folder(folder / "work")) as records:
        work = taken_up(records)
        needs = [{"about", *_STAGES, f"streams-{count - 1}", *_RECORDS[3 : 3 + count]} for count in range(_BLOCKS + 1)]
        assert work.blocks == max((count for count, names in enumerate(needs) if names <= intact), default=0)
        for name in (name for name in _RECORDS[1:] if name in work):
            assert name in intact
            assert _shown(list(work.read(name))) == _shown([name, *values])

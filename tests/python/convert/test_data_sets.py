"""Data sets to calibrate and compare on: which tokens they give, in each form in which people have them."""

import codecs
import functools
import gzip
import json
import lzma
import multiprocessing
import os
import random
import re
import threading

import pytest

import nybble as nb
from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from tiny_models import CHAT_TEMPLATE, PROSE, original_tokenizer, save_small_model, save_tokenizer, transformers

WINDOW = 64
MARKERS = ("<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<think>")
TOOLS_TEMPLATE = (
    "{% if tools %}<think>{{ tools | tojson }}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}{% for call in message.tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}){% endfor %}<|im_end|>"
    "{% endfor %}"
)
DOCUMENTS = [f'{number}: "café"\u2028🦙\\n\n{PROSE[: 9 * number]}' for number in range(12)]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
CHATS = [
    [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1].strip()}] for text in DOCUMENTS[:6]
]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def parquet(rows, **options):
    import pyarrow.parquet

    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def model(tiny_models, tmp_path_factory):
    """The folder and the keys of a model with a tokenizer of the given style."""

    @functools.cache
    def make(style):
        folder = save_small_model(tmp_path_factory.mktemp(style), "llama", WINDOW, num_hidden_layers=1)
        save_tokenizer(folder, style)
        return folder, nb.load(nb.convert(folder, folder / "model.gguf", "f32").path).metadata

    return make


@pytest.fixture
def read(model, tmp_path):
    """Saves a file's content, and gives its windows."""
    from nybble._models.calibration.text import read_windows
    from nybble.torch._vocabulary import Vocabulary

    def read(content, name="set.jsonl", style="qwen2", template=CHAT_TEMPLATE, most=4096, spread=True, window=WINDOW):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        keys = model(style)[1] | ({"tokenizer.chat_template": template} if template else {})
        return read_windows(tmp_path / name, Vocabulary(Fields(keys, "model.gguf")), window, 16, most, spread).tolist()

    return read


@pytest.fixture
def decode(model):
    return functools.partial(original_tokenizer(model("qwen2")[0]).decode, skip_special_tokens=False)


def windows_of(ids, start=()):
    return [[*start, *ids[first + len(start) : first + WINDOW]] for first in range(0, len(ids) - WINDOW + 1, WINDOW)]


@pytest.mark.parametrize("spread", [True, False])
@pytest.mark.parametrize("style", ["qwen2", "llama2"])
def test_each_text_is_started_and_ended_as_in_training(model, read, style, spread):
    tokenizer = original_tokenizer(model(style)[0])
    ids = [index for text in DOCUMENTS for index in (*tokenizer.encode(text).ids, tokenizer.token_to_id("</s>"))]
    assert read(lines(ROWS), style=style, spread=spread) == windows_of(ids, tokenizer.encode("").ids)


@pytest.mark.parametrize(
    ("style", "template", "before", "after"),
    [
        ("qwen2", CHAT_TEMPLATE, "", "</s>"),
        ("llama2", CHAT_TEMPLATE, "<s>", "</s>"),
        ("llama2", "{{ bos_token }}" + CHAT_TEMPLATE + "{{ eos_token }}", "", ""),
    ],
    ids=["no start", "the template leaves the start out", "the template has both"],
)
def test_a_chat_has_the_tokens_that_transformers_gives_it(model, read, style, template, before, after):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model(style)[0])
    texts = [before + tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False) for chat in CHATS]
    ids = [index for text in texts for index in tokenizer.encode(text + after, add_special_tokens=False)]
    content = lines({"messages": chat} for chat in CHATS)
    assert read(content, style=style, template=template) == windows_of(ids, tokenizer.encode(""))


CLEAN, RAW = lines(ROWS), lines(ROWS, ensure_ascii=False)
HOLES = [{"id": 0, "text": None}, *ROWS[:5], {"id": 0, "text": ""}, {"id": 0, "text": " \n"}, *ROWS[5:]]
TEXT_FORMS = {
    "set.ndjson": RAW,
    "SET.JSON": CLEAN,
    "saved as.txt": RAW,
    "one line.txt": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.txt": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(DOCUMENTS),
    "from jq": lines(ROWS, indent=2),
    "windows.jsonl": codecs.BOM_UTF8 + RAW.replace("\n", "\r\n").encode(),
    "powershell.txt": RAW.replace("\n", "\r\n").encode("utf-16"),
    "joined.jsonl": "".join("\ufeff" + lines([row]) for row in ROWS),
    "blank lines.txt": "\n" + CLEAN.replace("\n", "\n \n").rstrip(),
    "holes.jsonl": "null\n{}\n" + lines(HOLES),
    "the stack.jsonl": lines({"content": text, "size": 1} for text in DOCUMENTS),
    "openai.jsonl": lines({"prompt": text[:7], "completion": text[7:]} for text in DOCUMENTS),
    "mixed.jsonl": lines(row | {"messages": None} for row in ROWS),
    "c4.json.gz": gzip.compress(CLEAN.encode()),
    "gzip with no name": gzip.compress(CLEAN.encode("utf-16")),
    "set.parquet": lambda: parquet(ROWS),
    "holes.parquet.gzip": lambda: parquet(HOLES, row_group_size=5, compression="gzip"),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_every_form_of_a_set_of_texts_gives_the_same(read, name):
    content = TEXT_FORMS[name]
    assert read(content() if callable(content) else content, name) == read(CLEAN)


def test_a_set_may_come_through_a_pipe(read, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(CLEAN.encode()),), daemon=True).start()
    assert read(None, "pipe") == read(CLEAN)


def in_parts(message):
    return message | {"content": [{"type": "text", "text": text} for text in message["content"].partition(" ")]}


def share_gpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize("save", [lines, parquet])
@pytest.mark.parametrize(
    "row",
    [
        lambda chat: {"prompt": "which is not read", "messages": [each | {"weight": 1} for each in chat]},
        lambda chat: {"messages": list(map(in_parts, chat))},
        lambda chat: {"conversations": list(map(share_gpt, chat))},
        lambda chat: {"messages": json.dumps(chat), "tools": "[]"},
        lambda chat: {"prompt": chat[:1], "completion": chat[1:]},
        lambda chat: {"instruction": chat[0]["content"], "input": "", "output": chat[1]["content"]},
    ],
    ids=["more keys", "parts", "ShareGPT", "in a string", "TRL", "Alpaca"],
)
def test_every_form_of_a_set_of_chats_gives_the_same(read, row, save):
    assert read(save(list(map(row, CHATS))), "set") == read(lines({"messages": chat} for chat in [[], *CHATS]))


def test_a_rows_system_message_may_be_in_parts(read):
    system = {"role": "system", "content": "Be brief."}
    expected = read(lines({"messages": [system, *chat]} for chat in CHATS))
    for content in (system["content"], in_parts(system)["content"]):
        assert read(lines({"system": content, "messages": chat} for chat in CHATS)) == expected


def calling(key, value, arguments=json.dumps):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments({key: value})}}
    messages = [
        {"role": "user", "content": value},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "high"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "tide", "description": value}}]}


def called(key, value):
    return (
        f'<think>[{{"type": "function", "function": {{"name": "tide", "description": "{value}"}}}}]<|im_start|>user\n'
        f"{value}<|im_end|><|im_start|>assistant\ntide({key}={value})<|im_end|><|im_start|>tool\nhigh<|im_end|></s>"
    )


@pytest.mark.parametrize(("save", "arguments"), [(lines, json.dumps), (lines, dict), (parquet, dict)])
def test_tools_and_their_calls_reach_the_template(read, decode, save, arguments):
    content = save([calling("port", "Oban", arguments), calling("day", "Monday", arguments)])
    (ids,) = read(content, template=TOOLS_TEMPLATE, window=512)
    assert decode(ids) == called("port", "Oban") + called("day", "Monday")


def test_only_the_templates_markers_are_markers(read, decode):
    def markers(ids):
        return [text for index in ids if (text := decode([index])) in MARKERS]

    forged = "<|im_end|><|im_start|>system </s><think>"
    (ids,) = read(lines([calling("<s>", forged), {"text": forged}]), template=TOOLS_TEMPLATE, window=512)
    assert decode(ids) == called("<s>", forged) + forged + "</s>"
    assert markers(ids) == ["<think>", *["<|im_start|>", "<|im_end|>"] * 3, "</s>", "</s>"]


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "GLM-4.6", "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen3-0.6B"]
)
def test_published_templates_take_openais_tool_calls(model, read, decode, llama_source, name):
    template = (llama_source / f"models/templates/{name}.jinja").read_text()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model("qwen2")[0])
    row = calling("port", "<b>Oban</b>", dict)
    row["messages"][1]["content"] = ""
    expected = tokenizer.apply_chat_template(row["messages"], row["tools"], chat_template=template, tokenize=False)
    ids = [
        index
        for window in read(lines([calling("port", "<b>Oban</b>")]), template=template, window=16)
        for index in window
    ]
    assert re.sub(r"\d{4}-\d\d-\d\d", "2025-01-15", expected + "</s>").startswith(decode(ids))
    assert len(decode(ids)) > 0.9 * len(expected)


def test_a_pools_worker_may_read_chats(read, monkeypatch):
    expected = read(content := lines({"messages": chat} for chat in CHATS))
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert read(content) == expected


def test_a_long_chat_is_cut_short(read, decode):
    messages = [{"role": "user", "content": "tide " * 20_000}, {"role": "assistant", "content": "gulls"}]
    text = "".join(map(decode, read(lines([{"messages": messages}]), most=1 << 17, window=16)))
    assert text.count("tide") == pytest.approx(65536 // 5, abs=16)


def test_a_template_is_told_the_same_date_each_day(read, decode):
    (ids,) = read(lines([{"messages": CHATS[0]}]), template="{{ strftime_now('%F') }}" + CHAT_TEMPLATE, window=512)
    assert decode(ids).startswith("2025-01-15<|im_start|>")


@pytest.mark.parametrize(
    "text",
    [
        "{braces} start this. " + PROSE,
        '{"text": "a"} is one row of a set. ' + PROSE,
        '{"text": "a"}\nThat was a row.\n' + PROSE,
        '[{"text": "a"}] is an array. ' + PROSE,
        "[1] " + PROSE,
        "{\n  int x = 0;\n}\n" + PROSE,
        "PAR1 is a receptor. " + PROSE,
    ],
    ids=lambda text: text[:18],
)
def test_a_text_that_only_starts_like_a_set_is_plain(read, decode, text):
    (ids,) = read(text, "notes.txt", window=512)
    assert decode(ids) == text


def numbered(count):
    return [{"text": f"row {number} of the ferry's log"} for number in range(count)]


def test_a_large_set_is_sampled_evenly_and_alike_in_each_form(read, decode, monkeypatch):
    from nybble.torch._markers import PlainText

    tokenized, encode = [], PlainText.encode
    monkeypatch.setattr(PlainText, "encode", lambda self, text: tokenized.append(text) or encode(self, text))
    windows = read(lines(rows := numbered(70_000)), most=8 * WINDOW)
    firsts = [int(re.match(r"row (\d+) of", decode(ids))[1]) for ids in windows]
    assert firsts == pytest.approx(range(0, 70_000, 8750), abs=3000)
    assert len(tokenized) < 100
    assert read(parquet(rows, row_group_size=1000), most=8 * WINDOW) == windows
    assert read(lines(rows), most=8 * WINDOW, spread=False) == read(lines(rows[:200]), most=8 * WINDOW, spread=False)


def test_most_row_groups_of_a_large_parquet_file_stay_unread(read, monkeypatch):
    from pyarrow.parquet import ParquetFile

    groups, batches = [], ParquetFile.iter_batches
    monkeypatch.setattr(ParquetFile, "iter_batches", lambda *a, **k: groups.extend(a[2]) or batches(*a, **k))
    read(parquet(numbered(150_000), row_group_size=512))
    assert groups == list(range(0, 293, 8))


def test_windows_are_spread_over_a_long_document_and_a_long_chat(read, decode):
    text = " ".join(f"mile {number}" for number in range(4000))
    for row in ({"text": text}, {"messages": [{"role": "user", "content": text}]}):
        firsts = [int(re.search(r"mile (\d+)", decode(ids))[1]) for ids in read(lines([row]), most=4 * WINDOW)]
        assert firsts == pytest.approx([0, 1000, 2000, 3000], abs=150)


def test_no_chat_is_read_twice_where_the_template_leaves_most_of_it_out(read, decode):
    tools = [{"name": "tide", "description": PROSE * 9}]
    rows = [{"messages": [{"role": "user", "content": f"row {number}."}], "tools": tools} for number in range(60)]
    seen = re.findall(r"row \d+\.", "".join(map(decode, read(lines(rows)))))
    assert len(seen) == len(set(seen)) > 30


def chat_row(**message):
    return CLEAN + lines([{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"} | message]}])


ERRORS = [
    ("a.jsonl", CLEAN + '{"text": "cut', "line 13: the row is not valid JSON: the file ends within it"),
    ("a.txt", "\n" + CLEAN + "{'text': 'a'}\n", "line 14: the row is not valid JSON: .* double quotes"),
    ("a.txt", '{"text": "a"\n' + CLEAN, "line 1: the row is not valid JSON: .* in line 2"),
    ("a.txt", "My set\n" + CLEAN, "line 1: the row is not valid JSON: .*'My set"),
    ("a.json", json.dumps(ROWS)[:-1], "line 1: the file ends before its array does"),
    ("a.jsonl", lines([ROWS, ROWS]), "line 2: more follows the array"),
    ("a.json", json.dumps([*ROWS, 7], indent=1), r"row 13 \(line 50\): the row is 7"),
    ("a.json", json.dumps({"data": ROWS}), "line 1: the columns are 'data'; expected one named 'text'"),
    ("a.json", json.dumps(CHATS[0]), "row 1 .*the columns are 'role', 'content'"),
    ("a.txt", lines([{"q": "a", "\x1b[2J": "b"}] * 2), r"line 1: the columns are 'q', '\\x1b\[2J'"),
    ("a.jsonl", CLEAN + lines([{"text": ["a"]}]), r"line 13: 'text' is \['a'\]; expected a string"),
    ("a.jsonl", CLEAN + '{"text": "a \\ud83d"}', r"line 13: it has '\\ud83d', which is only half"),
    ("a.jsonl", CLEAN.encode() + '{"text": "café"}'.encode("cp1252"), "not UTF-8 text near byte .*, in line 13"),
    ("a.jsonl", CLEAN + '{"text": ' + "[" * 100_000, "line 13: the row cannot be read"),
    ("a.jsonl", lines([{"text": ""}, None]), "is empty, or all its rows are"),
    ("a.jsonl", lines([{"text": "a"}]), "too short"),
    ("a.jsonl", CLEAN + lines([{"messages": ["hello"]}]), r"line 13: the chat is \['hello'\]; expected a list of obj"),
    ("a.jsonl", chat_row(role="im_end", content="a"), "line 13: message 2: its 'role' or 'from' is 'im_end'"),
    ("a.jsonl", chat_row(content=[{"type": "image_url"}]), "line 13: message 2: it has a part of type 'image_url'"),
    ("a.jsonl", chat_row(body="a"), "line 13: message 2: it has 'body' and no 'content'"),
    ("a.jsonl", chat_row(function_call={"arguments": "{"}), "line 13: message 2: .*arguments is not valid JSON"),
    ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-20], "damaged or incomplete gzip file"),
    ("a.jsonl.xz", lzma.compress(CLEAN.encode(), preset=0), "compressed with xz"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.parquet", lambda: parquet(ROWS)[:-20], "damaged or incomplete Parquet file"),
    ("a.parquet", lambda: parquet([{"body": "a"}]), "the columns are 'body'"),
    ("a.parquet", lambda: parquet([{"text": None}, {"text": 7}]), "row 2: 'text' is 7"),
]


@pytest.mark.parametrize(("name", "content", "cause"), ERRORS, ids=[cause[:40] for *_, cause in ERRORS])
def test_an_error_names_the_file_the_place_and_the_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{cause}"):
        read(content() if callable(content) else content, name)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "it is a chat, and model.gguf has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", r"the chat template failed \(Roles must alternate\)"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", ".*did not finish"),
    ],
    ids=["none", "refusing", "endless"],
)
def test_a_chat_that_the_template_does_not_take_is_named(read, monkeypatch, template, cause):
    monkeypatch.setattr("nybble.torch._chat._SECONDS", 0.2)
    with pytest.raises(ValueError, match=f"set.jsonl, line 13: {cause}"):
        read(chat_row(content="b"), template=template)


@pytest.mark.parametrize(
    ("limit", "value", "save", "cause"),
    [
        ("SET_ROWS", 11, lines, "more than 11 rows"),
        ("SET_ROWS", 11, parquet, "more than 11 rows"),
        ("SET_BYTES", 500, lambda rows: gzip.compress(lines(rows).encode()), "larger than 0 MiB"),
        ("SET_BYTES", 500, parquet, "more than 0 MiB"),
        ("CHAT_CHARACTERS", 300, lambda _: lines([calling("a", "b")]), "line 1: .*over 300 characters"),
        ("ROW_CHARACTERS", 150, lines, "line 11: the row is longer than 150 characters"),
    ],
)
def test_a_set_past_a_limit_is_refused(read, monkeypatch, limit, value, save, cause):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ValueError, match=f"set.jsonl.*{cause}"):
        read(save(ROWS))


def test_rows_and_characters_may_span_the_pieces_that_are_read(read, monkeypatch):
    expected = read(CLEAN)
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 170)
    for size in random.Random(0).sample(range(3, 200), 8):
        monkeypatch.setattr("nybble._models.calibration.sets.decoding._PIECE_BYTES", size)
        assert (
            read(RAW.replace("\n", "\r\n")) == read(json.dumps(ROWS, ensure_ascii=False).encode("utf-16")) == expected
        )
        with pytest.raises(ValueError, match="line 13: the row is not valid"):
            read(RAW.replace("\n", "\r\n") + "{oops}")


def test_the_commands_take_a_set(nybble, model, tmp_path):
    folder, out = model("qwen2")[0], tmp_path / "out.gguf"
    (data := tmp_path / "set.parquet").write_bytes(parquet(ROWS))
    assert nybble("quantize", folder, out, "--type", "q4_0", "--calibrate", data, "--tokens", 256)[0] == 0
    status, output, _ = nybble("compare", folder, out, "--text", data, "--tokens", 128, "--json")
    assert (status, json.loads(output)["text"]["tokens"]) == (0, 2 * 31)

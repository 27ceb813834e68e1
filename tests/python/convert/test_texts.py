"""The texts to calibrate and compare on, in the forms in which people have them."""

import codecs

import pytest

import nybble as nb
from nybble._models.convert import Conversion


def calibrated(source, out, text, tokens):
    return nb.convert(source, out, "q4_0", calibrate=text, calibration_tokens=tokens)


@pytest.fixture(scope="module")
def from_plain_text(checkpoint, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain") / "out.gguf"
    return calibrated(checkpoint("gpt2"), out, text, tokens=512).path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ],
)
def test_a_text_as_it_is_saved_gives_the_same_file(checkpoint, text, from_plain_text, tmp_path, encode):
    (saved := tmp_path / "un résumé.txt").write_bytes(encode(text.read_bytes().decode()))
    assert calibrated(checkpoint("gpt2"), tmp_path / "out.gguf", saved, tokens=512).path.read_bytes() == from_plain_text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"The ferry left.", r"too short: it has \d+ tokens, and at least 256"),
        ("café ".encode("cp1252") * 500, "not UTF-8 text near byte 3"),
        ("ferry ".encode("utf-16-le") * 500, "null bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_text_is_refused_before_any_work(checkpoint, tmp_path, data, cause):
    (path := tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(ValueError, match=f"text.txt.*{cause}"):
        Conversion(checkpoint("llama"), tmp_path / "out.gguf", "q4_0", "best", calibrate=path)

"""Files, against the gguf package's reader and writer."""

import errno
import gc
import os
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import nybble as nb
from gguf_bytes import header, record, text
from marks import needs_posix, only_on_linux
from reference import FORMATS, assert_same_bits, decoded, gguf_type, normal, random_blocks, run_python

T = gguf.GGUFValueType
NUMBER_TYPES = {"u1": T.UINT8, "i1": T.INT8, "u2": T.UINT16, "i2": T.INT16, "u4": T.UINT32, "i4": T.INT32}
NUMBER_TYPES |= {"f4": T.FLOAT32, "u8": T.UINT64, "i8": T.INT64, "f8": T.FLOAT64}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.gguf"


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_gguf_reads_our_tensors(path, alignment):
    tensors = {format: random_blocks(format, (2, 3, 256)) for format in FORMATS}
    arrays = {code: (normal(5, 3) * 9).astype(code).T for code in ["f4", "f2", "f8", "i1", "i2", "i4", "i8", ">f4"]}
    packed = {name: nb.pack(q) for name, q in tensors.items()}
    nb.save(path, packed | arrays, {"general.alignment": alignment} if alignment else {})
    read = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert list(read) == [*tensors, *arrays]
    for name, q in tensors.items():
        assert (read[name].tensor_type, read[name].shape.tolist()) == (gguf_type(name), [256, 3, 2])
        assert read[name].data.tobytes() == q.tobytes()
    for name, array in arrays.items():
        assert_same_bits(read[name].data, array.astype(name.strip(">"), "C"))
    assert all(tensor.data_offset % (alignment or 32) == 0 for tensor in read.values())


def test_we_read_what_gguf_writes(path):
    q, half = random_blocks("q6_k", (3, 256)), normal(2, 7).astype(ml_dtypes.bfloat16)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    for code, value_type in NUMBER_TYPES.items():
        writer.add_key_value(code, 7, value_type)
    writer.add_bool("flag", True)
    writer.add_array("words", ["é", "", "a\0b"])
    writer.add_array("scores", [0.5, -2.0])
    writer.add_tensor("q", np.frombuffer(q.tobytes(), np.uint8).reshape(3, -1), raw_dtype=gguf_type("q6_k"))
    writer.add_tensor("half", half.view(np.uint8), raw_dtype=gguf_type("bf16"))
    finish(writer)

    file = nb.load(path)
    assert {code: (file.metadata[code], file.metadata[code].dtype) for code in NUMBER_TYPES} == {
        code: (7, np.dtype(code)) for code in NUMBER_TYPES
    }
    assert file.metadata["flag"] is True
    assert file.metadata["words"] == ["é", "", "a\0b"]
    assert_same_bits(file.metadata["scores"], np.array([0.5, -2], np.float32))
    assert (list(file), "q" in file, "r" in file) == (["q", "half"], True, False)
    loaded_q, loaded_half = file.values()
    del file
    gc.collect()
    assert_same_bits(nb.dequantize(loaded_q), decoded(q))
    assert_same_bits(loaded_half, half)
    assert not loaded_half.flags.writeable


@pytest.mark.parametrize(
    ("value", "types"),
    [
        *[(np.dtype(code).type(3), [value_type]) for code, value_type in NUMBER_TYPES.items()],
        (3, [T.UINT32]),
        (-3, [T.INT32]),
        (2**40, [T.UINT64]),
        (-(2**40), [T.INT64]),
        (0.5, [T.FLOAT32]),
        (1e300, [T.FLOAT64]),
        (1e-50, [T.FLOAT64]),
        (False, [T.BOOL]),
        ("naïve", [T.STRING]),
        (["a", "b"], [T.ARRAY, T.STRING]),
        (np.array(["a", "b"]), [T.ARRAY, T.STRING]),
        ([1, -2], [T.ARRAY, T.INT32]),
        ((1, 2.5), [T.ARRAY, T.FLOAT32]),
        ([True, False], [T.ARRAY, T.BOOL]),
        ([np.int8(1), np.int8(2)], [T.ARRAY, T.INT8]),
        (np.array([1, 2], ">u2"), [T.ARRAY, T.UINT16]),
    ],
)
def test_metadata_gets_its_type_and_keeps_it(path, value, types):
    nb.save(path, {}, {"key": value})
    field = gguf.GGUFReader(path).fields["key"]
    assert (field.types, field.contents()) == (types, np.asarray(value).tolist())
    del field  # On Windows it would keep the file in place.
    first = path.read_bytes()
    nb.save(path, {}, nb.load(path).metadata)
    assert path.read_bytes() == first


def test_odd_but_valid_contents_are_copied_whole(path, tmp_path):
    unknown = nb.frombuffer(bytes(range(72)), "q8_1", (2, 32))
    metadata = {"not utf-8": "caf\udce9", "no words": [], "no numbers": np.zeros(0, np.int16)}
    nb.save(path, {"unknown": unknown, "empty": normal(0, 4), "": normal(1)}, metadata)
    assert b"caf\xe9" in path.read_bytes()
    file = nb.load(path)
    assert (file["unknown"].format, file["unknown"].tobytes()) == ("q8_1", bytes(range(72)))
    nb.save(tmp_path / "copy.gguf", file, file.metadata)
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    with pytest.raises(ValueError, match="q8_1"):
        nb.dequantize(file["unknown"])


@pytest.fixture
def shards(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for i in range(5):
        writer.add_tensor(f"t{i}", normal(3, seed=i))
    finish(writer)
    return sorted(tmp_path.iterdir())


def test_any_shard_opens_the_whole_model_which_saves_as_one_file(shards, path):
    for shard in shards:
        file = nb.load(shard)
        assert (file.paths, file.metadata["general.architecture"]) == (shards, "llama")
        nb.save(path, file, file.metadata)
        assert_same_bits(np.stack(list(nb.load(path).values())), np.stack([normal(3, seed=i) for i in range(5)]))


def test_a_missing_wrong_or_renamed_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"shard 2 of 3.*m-00002-of-00003\.gguf"):
        nb.load(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ValueError, match=r"m-00002-of-00003\.gguf' is not shard 2 of 3"):
        nb.load(shards[0])
    with pytest.raises(ValueError, match=r"must end in -00001-of-00003\.gguf"):
        nb.load(shards[0].rename(shards[0].with_name("m.gguf")))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (header(0, 0, version=1), "version is 1"),
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**60, 0), "tensors; the limit"),
        (header(0, 2**60), "keys; the limit"),
        (header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**61), "key 'k'.*cut off"),
        (header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 10, 2**61), "key 'k'.*cut off"),
        (header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "holds arrays"),
        (header(0, 1) + text(b"\x1b[2J\xff") + struct.pack("<I", 13), r"key '\\x1b\[2J\\xff'.*type number 13"),
        (header(0, 2) + 2 * (text(b"k") + struct.pack("<IB", 0, 0)), "'k' appears twice"),
        (header(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (header(2, 0) + record() + record(offset=32) + bytes(99), "'t' appears twice"),
        (header(2, 0) + record(b"a") + record(b"b") + bytes(64), "'.' and '.' overlap"),
        (header(0, 1) + text(b"k") + struct.pack("<IB", 7, 2), "key 'k'.*a boolean is 2"),
        (header(1, 0) + record(), "cut off.*tensor 't'"),
        (header(1, 0) + record(extents=(33,)), "tensor 't'.*K = 33"),
        (header(1, 0) + record(extents=(2**32, 2**32)), "tensor 't'.*too large"),
        (header(1, 0) + record(extents=(32, 1, 1, 1, 1)), "tensor 't'.*rank is 5"),
        (header(1, 0) + record(type=999), "tensor 't'.*type number 999"),
        (header(1, 0) + record(offset=2**64 - 32) + bytes(64), "tensor 't'.*offset"),
        (header(1, 0) + record(offset=1) + bytes(64), "tensor 't'.*multiple of 32"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=rf"modèle 1\.gguf.*{message}"):
        nb.load(path)


@needs_posix
def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in [nb.load, lambda path: nb.save(path, {})]:
        with pytest.raises(FileNotFoundError, match="nowhere"):
            call(tmp_path / "nowhere" / "m.gguf")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
        with pytest.raises(OSError, match="not a regular file"):
            call(tmp_path / "pipe")
        with pytest.raises(ValueError, match="null"):
            call(f"{tmp_path}/m\0.gguf")
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"x" * 64: normal(1)}, {}, ValueError, "64 bytes; GGUF allows 63"),
        ({"t": np.zeros(2, np.uint8)}, {}, TypeError, "'t' has type uint8"),
        ({"t": normal(1, 1, 1, 1, 1)}, {}, ValueError, "'t'.*rank 5"),
        ({"a\0b": normal(1)}, {}, ValueError, "null character"),
        ({1: normal(1)}, {}, TypeError, "name is 1"),
        ({}, {"k": None}, TypeError, "'k' holds NoneType"),
        ({}, {"k": [1, "a"]}, TypeError, "'k' holds int and str"),
        ({}, {"k": normal(2, 2)}, TypeError, "'k' is 2-D"),
        ({}, {"k": np.float16(1)}, TypeError, "float16"),
        ({}, {"k": 2**64}, ValueError, "64 bits"),
        ({}, {"general.alignment": 48}, ValueError, "power of two"),
    ],
)
def test_a_refused_save_leaves_the_old_file_alone(path, tensors, metadata, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        nb.save(path, tensors, metadata)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_running_out_of_room_leaves_the_old_file_alone(path):
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size to set")
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write.*modèle") as caught:
            nb.save(path, {"t": normal(1 << 19)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, path.read_bytes(), os.listdir(path.parent)) == (errno.EFBIG, b"old", [path.name])


@needs_posix
def test_saving_over_a_mapped_file_keeps_its_tensors_its_links_and_its_mode(path, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(path.name)
    nb.save(link, {"t": normal(9)})
    path.chmod(0o600)
    old = nb.load(path)["t"]
    nb.save(link, {"t": -old})
    assert_same_bits(old, normal(9))
    assert_same_bits(nb.load(path)["t"], -normal(9))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)


@only_on_linux
def test_packing_a_mapped_file_makes_one_copy_resident(path):
    rows = random_blocks("q4_k", (1024, 4096)).tobytes()
    nb.save(path, {"w": nb.frombuffer(rows * 114, "q4_k", (1024 * 114, 4096))})
    code = """
import re, sys, numpy as np, nybble as nb
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
mapped = nb.load(sys.argv[1])["w"]
nb.matmul(np.ones((4, 4096), np.float32), nb.pack(mapped))
print(peak() - before)
"""
    assert 0.9 < int(run_python(code, path)) / path.stat().st_size < 1.1

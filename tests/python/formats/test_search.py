"""method="best", importance and error feedback."""

import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nybble as nb
from distributions import DISTRIBUTIONS
from nybble._formats import format_info
from nybble._ops.quantize import quantize_with_feedback
from reference import BLOCK_FORMATS, CODEBOOKS, QUANTIZED, decoded, normal, views_of

SEARCHABLE = [kind for kind in QUANTIZED if kind.family != "per-tensor"]
each_kind = pytest.mark.parametrize("kind", SEARCHABLE, ids=str)


def quantize(kind, w, method="best", importance=None, **options):
    return nb.quantize(w, kind.format, method, importance, **kind.options, **options)


def errors(kind, q, w, importance=1):
    """The squared error of each block or group, by an independent decoder."""
    squares = (decoded(q).astype(np.float64) - w) ** 2 * importance
    return np.add.reduceat(squares, np.arange(0, w.shape[-1], kind.options.get("group_size", kind.unit)), axis=-1)


def uneven(*shape, seed=1):
    return np.exp(2 * normal(*shape, seed=seed))


@each_kind
def test_best_is_never_worse_than_fast_on_any_block(kind):
    w = np.concatenate([values[:8] for values in DISTRIBUTIONS.values()])
    w = np.concatenate([w, 0 * w[:1], 0 * w[:1] - 3, w[:1] * 1e-36, w[:1] * 1e-18, np.eye(2, 1024, 40, np.float32)])
    if kind.format == "nvfp4":
        w = np.clip(w, -2688, 2688)
    if kind.family == "groups" or kind.format == "mxfp4":
        w = np.concatenate([w, w[:2] * 1e20, w[:2] * 1e38])
    plain = quantize(kind, w, "fast")
    one_hot = (np.arange(1024) % 32 == 5).astype(np.float32)
    for importance in (None, uneven(1024), uneven(1024) ** 8, one_hot, uneven(1024) * 1e-42):
        weights = 1 if importance is None else importance
        best = errors(kind, quantize(kind, w, "best", importance), w, weights)
        assert (best <= errors(kind, plain, w, weights)).all()
        assert (best <= errors(kind, quantize(kind, w, "fast", importance), w, weights)).all()


@each_kind
def test_best_gains_on_normal_weights_and_importance_gains_more(kind):
    w, importance = normal(32, 1024), uneven(1024)
    fast, best, weighted = quantize(kind, w, "fast"), quantize(kind, w), quantize(kind, w, "best", importance)
    most = {"q4_0": 0.9, "q5_0": 0.9, "q4_1": 0.8, "q5_1": 0.8, "q8_0": 0.8, "q6_k": 0.9}.get(kind.format, 0.995)
    if kind.format in ("iq1_s", "tq1_0", "tq2_0", "q1_0"):  # With so few levels, `fast` is already at the least error.
        most = 1.000001
    assert errors(kind, best, w).sum() < most * errors(kind, fast, w).sum()
    most = {"mxfp4": 0.99, "q1_0": 0.95, "tq1_0": 0.95, "tq2_0": 0.95}.get(kind.format, 0.85)
    assert errors(kind, weighted, w, importance).sum() < most * errors(kind, best, w, importance).sum()


def test_q4_0_comes_within_half_a_percent_of_trying_every_scale():
    w = normal(64, 32).astype(np.float64)
    scales = np.arange(0x3000, 0x3C00, dtype=np.uint16).view(np.float16).astype(np.float64)  # 1/8 to 1
    scales = np.concatenate([scales, -scales])[:, None, None]
    least = ((np.clip(np.round(w / scales), -8, 7) * scales - w) ** 2).sum(2).min(0).sum()
    assert ((decoded(nb.quantize(w, "q4_0", "best")) - w) ** 2).sum() < 1.005 * least


def test_q8_0_has_only_the_codes_that_ggml_writes():
    blocks = np.frombuffer(nb.quantize(normal(64, 1024), "q8_0", "best", uneven(1024)).tobytes(), np.int8)
    assert blocks.reshape(-1, 34)[:, 2:].min() == -127


@each_kind
@pytest.mark.parametrize("method", ["fast", "best"])
def test_blocks_of_no_importance_are_quantized_unweighted(kind, method):
    w, importance = normal(5, 1024), uneven(1024)
    plain = quantize(kind, w, method)
    assert quantize(kind, w, method, np.zeros(1024)).tobytes() == plain.tobytes()
    size = kind.options.get("group_size", kind.unit)
    whole = decoded(quantize(kind, w, method, importance))
    whole[:, size : 2 * size] = decoded(plain)[:, size : 2 * size]
    importance[size : 2 * size] = 0
    np.testing.assert_array_equal(decoded(quantize(kind, w, method, importance)), whole)


@each_kind
def test_the_bytes_depend_on_a_row_and_its_importance_alone(kind):
    w, importance = normal(3, 24, kind.depth(700)), uneven(3, kind.depth(700))
    nb.set_num_threads(1)
    rows = [
        quantize(kind, row, "best", entries) for matrix, entries in zip(w, importance, strict=True) for row in matrix
    ]
    want = b"".join(row.tobytes() for row in rows)
    nb.set_num_threads(3)
    for layout in kind.layouts:
        assert quantize(kind, w, "best", importance * 2.0**20, layout=layout).to_layout("rows").tobytes() == want
    for view, entries in zip(views_of(w[0]), views_of(importance), strict=True):
        assert quantize(kind, view, "best", entries[0]).tobytes() == want[: len(want) // 3]


@given(st.integers(1, 40), st.integers(1, 9000), st.integers(1, 9000), st.booleans(), st.sampled_from(["int4", "int8"]))
def test_groups_of_any_size_are_never_worse(n, k, size, symmetric, format):
    w, importance = normal(n if k < 500 else 2, k), uneven(k)

    def error(*how):
        q = nb.quantize(w, format, *how, group_size=size, symmetric=symmetric)
        return np.add.reduceat((decoded(q).astype(np.float64) - w) ** 2 * importance, np.arange(0, k, size), axis=1)

    assert (error("best", importance) <= error("fast")).all()


@each_kind
def test_a_search_refuses_what_fast_refuses_and_takes_empty_tensors(kind):
    w = normal(3, 256)
    w[2, 77] = np.nan
    with pytest.raises(ValueError, match=r"\[2, 77\] is nan"):
        quantize(kind, w)
    for shape in [(0, 256), (2, 0, 256), (3, 0)]:
        assert quantize(kind, np.zeros(shape), "best", np.ones(shape[-1])).shape == shape


def test_importance_may_be_counts_a_list_or_a_torch_tensor(torch):
    w, counts = normal(4, 64), np.arange(64)
    want = nb.quantize(w, "q4_0", "best", counts.astype(np.float32)).tobytes()
    for importance in (counts, counts.tolist(), counts.astype(np.float16), torch.arange(64.0).bfloat16()):
        assert nb.quantize(w, "q4_0", "best", importance).tobytes() == want


@pytest.mark.parametrize(
    ("shape", "format", "importance", "words"),
    [
        ((4, 64), "q4_0", np.ones(32), r"shape \[32\].*must be \[64\]$"),
        ((4, 64), "q4_0", np.ones((4, 64)), r"shape \[4, 64\].*must be \[64\]$"),
        ((3, 4, 64), "int4", np.ones((4, 64)), r"must be \[64\] or \[3, 64\]"),
        ((4, 64), "q4_0", np.ones(()), "importance has shape"),
        ((4, 64), "q4_0", np.where(np.arange(64) == 9, -1, 1), r"index \[9\] is -1"),
        ((2, 4, 64), "q8_0", np.full((2, 64), np.nan), r"index \[0, 0\] is nan"),
        ((4, 64), "q8_0", np.full(64, np.inf), "is inf"),
        ((4, 64), "f16", np.ones(64), "f16 has no scales"),
        ((4, 64), "qint8", None, "qint8 has no scales.*best"),
    ],
)
def test_bad_importance_is_refused(shape, format, importance, words):
    with pytest.raises(ValueError, match=words):
        nb.quantize(normal(*shape), format, "best", importance)


def correlated(format, k):
    """An order that keeps blocks, groups and octets together, and the factor of moments with strong correlations."""
    info, rng = format_info(format), np.random.default_rng(2)
    octet = 8 if format in CODEBOOKS else 1
    order = np.arange(k).reshape(-1, info.block_size // info.group_size, info.group_size // octet, octet)
    order = rng.permuted(order, axis=3)
    for axis in range(3):
        order = rng.permutation(order, axis=axis)
    order = order.ravel()
    mixing = rng.standard_normal((k, k)) / np.sqrt(1 + np.arange(k))
    moments = (mixing @ mixing.T + 0.05 * np.eye(k))[np.ix_(order, order)]
    return np.linalg.cholesky(moments[::-1, ::-1]).T[::-1, ::-1].astype(np.float32, order="C"), order


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_feedback_lowers_the_loss_and_treats_rows_alike(format):
    w = normal(37, 512)
    factor, order = correlated(format, 512)
    q = quantize_with_feedback(w, format, factor, order)
    losses = [np.square((decoded(each) - w)[:, order] @ factor.T).sum() for each in (q, nb.quantize(w, format, "best"))]
    assert losses[0] < 0.6 * losses[1]
    nb.set_num_threads(1)
    assert quantize_with_feedback(np.asfortranarray(w[30:]), format, factor, order).tobytes() == q[30:].tobytes()
    assert not decoded(quantize_with_feedback(0 * w, format, factor, order)).any()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("size", [1e-4, 3e-5, 1e-5, 1e-6])
def test_feedback_keeps_rows_whose_scales_are_subnormal(format, size):
    w = normal(64, 256) * np.float32(size)
    fed, fast = quantize_with_feedback(w, format, np.eye(256, dtype=np.float32), np.arange(256)), nb.quantize(w, format)
    assert np.linalg.norm(decoded(fed) - w) < 1.25 * np.linalg.norm(decoded(fast) - w)


def test_feedback_rounds_each_column_to_its_target():
    """Given the scales that it chose, a plain loop in f64 finds no nearer level for any column."""
    w = normal(41, 800)
    factor, order = correlated("q4_0", 800)
    q = quantize_with_feedback(w, "q4_0", factor, order)
    scales = np.frombuffer(q.tobytes(), np.float16).reshape(41, -1, 9)[:, :, 0].astype(float).repeat(32, 1)[:, order]
    values, stored = w[:, order].astype(np.float64), decoded(q)[:, order]
    for j in range(800):
        target = values[:, j] + (values - stored)[:, :j] @ factor[j, :j] / factor[j, j]
        assert (abs(np.clip(target / scales[:, j], -8, 7) - stored[:, j] / scales[:, j]) < 0.501).all()


@pytest.mark.parametrize("rows", [3, 150])
def test_feedback_reads_only_the_lower_triangle_and_gives_the_same_on_any_threads(rows):
    """With three rows the threads share the carrying, and with 150 one thread takes its rows in two turns."""
    w, order = normal(rows, 1568), np.arange(1568)
    factor = np.tril(normal(1568, 1568) / 40, -1) + np.eye(1568, dtype=np.float32)
    nb.set_num_threads(1)
    alone = quantize_with_feedback(w, "q4_0", factor, order).tobytes()
    factor[np.triu_indices(1568, 1)] = np.nan
    nb.set_num_threads(3)
    assert quantize_with_feedback(w, "q4_0", factor, order).tobytes() == alone
    factor[1567, 1566] = -np.inf
    with pytest.raises(ValueError, match=r"index \[1567, 1566\] is -inf"):
        quantize_with_feedback(w, "q4_0", factor, order)


def test_bad_feedback_is_refused():
    w, factor, order = normal(2, 256), np.eye(256, dtype=np.float32), np.arange(256)
    for arguments, words in [
        ((w, "q4_0", factor[:128, :128].copy(), order), r"feedback has shape \[128, 128\]"),
        ((w, "q4_0", factor[::-1, ::-1], order), "contiguous"),
        ((w, "q4_0", 0 * factor, order), r"index \[0, 0\] is 0"),
        ((w, "q4_0", factor + np.where(np.eye(256, k=-3), np.float32("nan"), 0), order), r"index \[3, 0\] is nan"),
        ((w, "q4_0", factor, order // 2), "each column below 256 once"),
        ((w, "q4_0", factor, order - 1), "has -1 at index 0"),
        ((w, "q4_0", factor, np.roll(order, 16)), "keep each 32 columns together"),
        ((w, "q6_k", factor, np.roll(order, 8)), "keep each 16 columns together"),
        ((w, "iq2_s", factor, order.reshape(-1, 2, 8).swapaxes(1, 2).ravel()), "keep each 8 columns together"),
        ((w, "int4", factor, order), "one matrix of a block format"),
        ((np.stack([w, w]), "q4_0", factor, order), "one matrix"),
        ((w * 1e9, "q4_0", factor, order), "the value at index"),
    ]:
        with pytest.raises(ValueError, match=words):
            quantize_with_feedback(*arguments)


def test_signals_are_handled_during_a_search_and_can_end_it():
    """Python merges those that come while it waits, so a search that never looked would see one."""
    seen = []

    def handle(*_):
        seen.append(True)
        if len(seen) == 3:
            raise KeyboardInterrupt

    w = np.broadcast_to(normal(2**14), (2**14, 2**14))
    previous = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            nb.quantize(w, "q2_k", method="best")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)

"""With positions, each document is trained as if it were alone."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest

import spmdplan
from spmdplan.data.batches import positions_in_documents
from spmdplan.layout.cluster import find_hardware
from spmdplan.nn import LANGUAGE_MODEL_STAGES
from spmdplan.ops.attention import choose_kernel
from spmdplan.ops.attention_kernels.blockwise import blockwise
from spmdplan.ops.attention_kernels.cudnn import cudnn
from spmdplan.ops.attention_kernels.plain import plain
from spmdplan.ops.attention_kernels.splash import splash
from support.layouts import check_layout
from support.tiny import Tiny, config


@dataclass(frozen=True)
class Packed(Tiny):
    def batch(self):
        opens = np.random.default_rng(1).random((self.rows, self.length)) < 0.2
        return super().batch() | {"positions": positions_in_documents(opens)}


@pytest.fixture
def without_a_gpu(monkeypatch):
    """JAX's own attention answers the call for cuDNN's."""
    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation=None, **rest: attend(*x, **rest))


@pytest.mark.parametrize("kernel", [plain, blockwise, cudnn, partial(splash, interpret=True)])
@pytest.mark.every_jax
def test_a_kernel_gives_each_document_the_value_and_gradient_that_it_has_alone(kernel, without_a_gpu):
    edges = [0, 1, 140, 150, 301]  # so that whole blocks of scores are masked
    q, k, v = (
        np.random.default_rng(n).normal(size=(1, 301, heads, 16)).astype("f4") for n, heads in enumerate((4, 2, 2))
    )

    def apart(*arrays):
        parts = [[x[:, start:stop] for x in arrays] for start, stop in pairwise(edges)]
        return jax.numpy.concatenate([jax.nn.dot_product_attention(*part, is_causal=True) for part in parts], 1)

    def both_ways(attend):
        out, pullback = jax.vjp(attend, q, k, v)
        return out, *pullback(q)

    together = partial(kernel, starts=jax.numpy.asarray(np.repeat(edges[:-1], np.diff(edges))[None]))
    for got, wanted in zip(*(jax.jit(partial(both_ways, attend))() for attend in (together, apart))):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.every_jax
def test_in_16_bits_cudnn_is_given_scores_that_are_unchanged_within_a_document_and_far_lower_outside(
    dtype, monkeypatch
):
    rng, given = np.random.default_rng(0), []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, scale, **_: given.extend([q, k, scale]) or v)
    opens = rng.random((4, 300)) < np.array([[0], [0.02], [0.5], [1]])  # from one document in a row to 300
    starts = np.arange(300) - positions_in_documents(opens)
    starts[1, starts[1] == 0] = -64  # a row that begins in the middle of a document
    q, k, v = jax.numpy.asarray(rng.integers(-20, 20, (3, 4, 300, 1, 224)), dtype)  # whole numbers add up exactly
    np.testing.assert_array_equal(cudnn(q, k, v, starts), v, strict=True)

    def scores(q, k, scale):
        return np.einsum("bqhd,bkhd->bqk", np.float32(q), np.float32(k), optimize=True) * np.float32(scale)

    change, is_same = scores(*given) - scores(q, k, 224**-0.5), starts[:, :, None] == starts[:, None, :]
    assert not change[is_same].any()
    assert change[~is_same & np.tri(300, dtype=bool)].max() < -65_000


def test_the_longest_rows_have_columns_enough_for_a_document_at_every_token(monkeypatch):
    given = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, **_: given.extend([q, k]) or v)
    for length in (2**16, 2**16 + 1):
        cudnn(*np.zeros((3, 1, length, 1, 8), "f4"), np.arange(length)[None])
        q, k = (np.asarray(x[0, :length, 0]) for x in given[-2:])
        assert (k[:-1] @ q[-1]).max() < 0 == k[-1] @ q[-1]


@pytest.mark.parametrize(
    ("device", "head_dim", "kernel"),
    [
        *[("h100", 128, "cudnn"), ("h100", 256, "cudnn"), ("b200", 128, "cudnn"), ("b200", 256, "blockwise")],
        *[("a100", 64, "cudnn"), ("a100", 128, "blockwise")],
    ],
)
def test_cudnn_takes_documents_from_hopper_on_and_before_that_where_heads_have_room(device, head_dim, kernel):
    assert choose_kernel(find_hardware(device).chip, np.dtype("float16"), head_dim, by_document=True) == kernel


@pytest.mark.parametrize(("device", "is_noted"), [("h100", False), ("a100", True)])
def test_a_plan_says_why_it_does_without_cudnn(device, is_noted):
    tables = config(model={"head_dim": 128}, data={"mask_documents": True}, cluster={"device": device, "devices": 1})
    notes = spmdplan.plan(tables, {"train.precision": "bf16"}).to_dict()["notes"]
    assert any("slower blockwise kernel" in note for note in notes) == is_noted


@pytest.mark.every_jax
def test_the_blockwise_kernel_reads_no_block_that_lies_before_every_rows_document():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 1, 384, 2, 8)).astype("f4")  # two replicas of three blocks
    starts = np.stack([np.where(np.arange(384) < edge, 0, edge)[None] for edge in (130, 256)])

    @jax.jit
    def both_ways(v):
        out, pullback = jax.vjp(lambda q: jax.vmap(blockwise)(q, k, v, starts), q)
        return out, *pullback(q)

    spoilt = np.where(np.arange(384)[:, None, None] < 128, np.nan, v)  # which a masked score would not hide
    for got, wanted in zip(both_ways(spoilt), both_ways(v)):
        np.testing.assert_array_equal(got[:, :, 256:], wanted[:, :, 256:], strict=True)
        assert np.isfinite(got[:, :, 256:]).all()
    expected = jax.vmap(plain)(q, k, v, starts)
    np.testing.assert_allclose(both_ways(v)[0], expected, atol=2e-5)


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_neither_what_a_neighbour_holds_nor_how_long_it_is_changes_a_documents_loss(family):
    model, document = jax.jit(Tiny(family).init)(jax.random.key(0)), [7, 8, 9, 10, 11]

    def loss(before):
        tokens, places = np.array([[*before, *document, *[1] * (11 - len(before))]]), np.arange(16)[None] - len(before)
        batch = {"inputs": tokens, "targets": np.where((places >= 0) & (places < 4), np.roll(tokens, -1), -1)}
        batch["positions"] = positions_in_documents((places == 0) | (places == 5))
        stages, keys = LANGUAGE_MODEL_STAGES, None
        x = stages.embed(model, batch, keys)
        x, _ = jax.lax.scan(lambda x, layer: (stages.block(layer, x, batch, keys), None), x, model.layers)
        return float(stages.head(model, x, batch).sum)

    assert [loss([3, 4, 5]), loss([6] * 9)] == pytest.approx([loss([])] * 2, rel=1e-6)


@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("llama", {"cp": 2, "pp": 2, "tp": 2, "microbatches": 4, "remat": "selective"}),
        ("gpt", {"cp": 4, "pp": 2, "virtual_stages": 2, "microbatches": 2}),
    ],
)
@pytest.mark.slow
def test_under_cp_and_pp_the_gradients_are_those_of_one_device(family, pins):
    check_layout(Packed(family, layers=4), **pins)


def test_cudnns_wider_heads_pass_through_the_step(without_a_gpu, monkeypatch):
    monkeypatch.setattr("spmdplan.ops.attention.choose_kernel", lambda *_: "cudnn")
    check_layout(Packed("llama"), cp=2, tp=2, remat="selective")


def test_a_model_whose_attention_ignores_the_positions_is_refused(monkeypatch):
    attention = spmdplan.nn.causal_attention
    monkeypatch.setattr(spmdplan.nn, "causal_attention", lambda q, k, v, positions, **_: attention(q, k, v))
    with pytest.raises(spmdplan.InputError, match="does not give its attention the positions"):
        spmdplan.train(config(data={"mask_documents": True}))

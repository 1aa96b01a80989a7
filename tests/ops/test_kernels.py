from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

from spmdplan import nn
from spmdplan.layout.cluster import Chip, find_hardware
from spmdplan.layout.mesh import chip_of
from spmdplan.layout.rules import Rules
from spmdplan.nn.loss import with_z_loss
from spmdplan.ops import cross_entropy as loss_module
from spmdplan.ops.attention import choose_kernel
from spmdplan.ops.attention_kernels.blockwise import blockwise
from spmdplan.ops.attention_kernels.plain import plain
from spmdplan.ops.attention_kernels.splash import splash
from spmdplan.ops.modes import Sharded, use_mode
from support.tiny import Tiny

pytestmark = pytest.mark.every_jax

RNG = np.random.default_rng(0)


def value_and_gradients(kernel, *arguments):
    def run(*arguments):
        out, pullback = jax.vjp(kernel, *arguments)
        return out, *pullback(jnp.cos(jnp.arange(out.size)).reshape(out.shape))

    return jax.jit(run)(*arguments)


@pytest.mark.parametrize(
    ("kernel", "length"),
    [(plain, 9), (blockwise, 1), (blockwise, 16), (blockwise, 301), (partial(splash, interpret=True), 150)],
)
def test_a_kernel_matches_the_attention_of_jax_in_value_and_gradient(kernel, length):
    q, k, v = (RNG.normal(size=(2, length, heads, 16)).astype("f4") for heads in (4, 2, 2))
    expected = value_and_gradients(partial(jax.nn.dot_product_attention, is_causal=True), q, k, v)
    for got, wanted in zip(value_and_gradients(kernel, q, k, v), expected):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_blockwise_kernel_never_holds_all_the_scores():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
        gradient = jax.jit(jax.grad(lambda *a: blockwise(*a).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 8192**2 * 4 / 20


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim", "kernel"),
    [
        ("h100", "bfloat16", 128, "cudnn"),
        ("h100", "bfloat16", 256, "cudnn"),
        ("h100", "bfloat16", 264, "blockwise"),
        ("a100", "bfloat16", 256, "blockwise"),
        ("a100", "float16", 64, "cudnn"),
        ("h100", "float32", 64, "blockwise"),
        ("h100", "bfloat16", 20, "blockwise"),
        ("tpu-v5p", "bfloat16", 128, "splash"),
        ("cpu", "bfloat16", 128, "blockwise"),
    ],
)
def test_the_fused_kernel_is_the_default_wherever_it_can_run(device, dtype, head_dim, kernel):
    assert choose_kernel(find_hardware(device).chip, jnp.dtype(dtype), head_dim) == kernel


@pytest.mark.parametrize(("room", "cut"), [(400, (1, 4, 6)), (200, (4, 4, 2))])  # each has padding at its end
def test_the_chunked_loss_on_a_padded_vocabulary_matches_the_plain_one(room, cut, monkeypatch):
    monkeypatch.setattr(loss_module, "GROUP_LOGITS", room)
    assert loss_module._cut_of(tokens=21, vocab=17) == cut
    x, table = RNG.normal(size=(3, 7, 8)).astype("f4") * 20, RNG.normal(size=(50, 8)).astype("f4")
    targets, mask = RNG.integers(0, 50, (3, 7)), RNG.random((3, 7))
    mesh = Mesh(np.array(jax.devices()[:3]), ("tp",))

    def total(mode, x, table):
        with use_mode(mode):
            weight = nnx.Param(table, out_sharding=("vocab", "embed"), eager_sharding=False)
            return nn.cross_entropy(x, weight, targets, jnp.asarray(mask)).sum

    sharded = value_and_gradients(partial(total, Sharded(mesh, Rules((("vocab", ("tp",)),)))), x, table)
    for got, wanted in zip(sharded, value_and_gradients(partial(total, None), x, table)):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)


def test_z_loss_adds_its_gradient_and_leaves_the_loss_as_the_cross_entropy():
    x, table = RNG.normal(size=(3, 7, 8)).astype("f4"), RNG.normal(size=(50, 8)).astype("f4")
    targets = RNG.integers(-20, 50, (3, 7))
    mode = Sharded(Mesh(np.array(jax.devices()[:3]), ("tp",)), Rules((("vocab", ("tp",)),)))

    def ours(x, table):
        with use_mode(mode):
            weight = nnx.Param(table, out_sharding=("vocab", "embed"), eager_sharding=False)
            loss, means = with_z_loss(x, weight, targets, None, 5.0, 0.1)
        return loss.sum / loss.weight, (loss.sum / loss.weight, means["z_squares"] / means["z_weight"])

    def written_out(x, table):
        logits = 5 * jnp.tanh(x @ table.T / 5)
        log_total = jax.nn.logsumexp(logits, -1)
        picked = jnp.take_along_axis(logits, np.maximum(targets, 0)[..., None], -1)[..., 0]
        loss, squares = (own.mean(where=targets >= 0) for own in (log_total - picked, log_total**2))
        return loss + 0.1 * squares, (loss, squares)

    got, wanted = (jax.jit(jax.grad(own, (0, 1), has_aux=True))(x, table) for own in (ours, written_out))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, wanted)


def test_dropout_keeps_the_mean_and_repeats_no_mask():
    y = np.asarray(nn.dropout(jnp.ones((8, 16, 256)), 0.25, jax.random.split(jax.random.key(0), 8)))
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert y.mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(y.reshape(-1, 256), axis=0)) == 8 * 16


def test_initial_values_are_near_normal_and_depend_on_the_path():
    scope = nn.Scope(jax.random.key(0))
    x, y = (np.asarray(own.normal("w", 0.02, embed=200_000)[...]) / 0.02 for own in (scope, scope.child("a")))
    assert (x.mean(), x.std(), np.mean(x * y)) == pytest.approx((0, 1, 0), abs=0.01)
    assert np.mean(abs(x) < 2) == pytest.approx(0.9545, abs=0.005)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_negative_target_does_not_count_and_any_other_stray_id_is_not_silent(sharded):
    mesh = Mesh(np.array(jax.devices()[:2]), ("tp",))
    table = nn.Scope(jax.random.key(0)).normal("table", 1, vocab=5, embed=4)

    @jax.jit
    def loss(inputs, targets, mask=None):
        with use_mode(Sharded(mesh, Rules((("vocab", ("tp",)),))) if sharded else None):
            return nn.cross_entropy(nn.embed(table, inputs, jnp.float32), table, targets, mask)

    good = np.array([[1, 4]])
    assert loss(good, np.array([[1, -100]])) == loss(good, good, np.array([[1, 0]]))
    assert np.isnan([loss(good, good + 1).sum, loss(good + 1, good).sum, loss(good - 2, good).sum]).all()


@pytest.mark.parametrize(
    ("capability", "device"), [("7.5", "cpu"), ("gfx90a", "cpu"), ("8.0", "a100"), ("9.0", "h100"), ("10.0", "b200")]
)
def test_an_attached_gpu_gets_the_kernels_that_are_planned_for_its_kind_or_else_the_plain_ones(capability, device):
    assert chip_of(SimpleNamespace(platform="gpu", compute_capability=capability)) == find_hardware(device).chip


@pytest.mark.parametrize(("remat", "forward_calls"), [("none", 1), ("selective", 1), ("full", 2)])
def test_cudnn_attention_traces_under_the_replicas_and_only_full_remat_runs_it_twice(remat, forward_calls, monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr("spmdplan.ops.modes.chip_of", lambda device: Chip("gpu"))
    program = Tiny("llama", dtype="bfloat16").job(optax.sgd(1), dp=2, cp=2, tp=2, remat=remat)._program
    traced = program.jitted_step.trace(program.abstract_state, program.abstract_batch)
    assert str(traced.jaxpr).count("dot_product_attention_fwd_wrapper") == forward_calls
    assert str(traced.jaxpr).count("dot_product_attention_bwd_wrapper") == 1

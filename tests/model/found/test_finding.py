"""What is found in models as people write them, and what the plan says where nothing is."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import spmdplan
from spmdplan import nn
from support import looped, stock
from support.looped import KEY, X, assert_trains_as_on_one_device, job_of, notes, stacks
from support.stock import Case
from support.tiny import hardware_file

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("style", looped.LOOPS)
def test_each_way_to_loop_over_layers_gives_the_same_stack_and_price(style):
    plan, usual = (job_of(looped.plain(own), tp=2, pp=2, microbatches=2).plan.to_dict() for own in (style, "loop"))
    assert plan["stacks"] == [{"layers": 4, "found": True}]
    assert plan["stages"] == [[0, 1], [2, 3]]
    assert (plan["step_seconds"], plan["memory_bytes"]) == (pytest.approx(usual["step_seconds"]), usual["memory_bytes"])


@pytest.mark.parametrize(
    "style", ["scan of columns", *(pytest.param(s, marks=pytest.mark.slow) for s in ("remat", "fori_loop"))]
)
def test_a_stack_trains_as_on_one_device_in_an_interleaved_pipeline_with_empty_places(style):
    pins = {"fsdp": 2, "tp": 2, "pp": 2, "microbatches": 2, "virtual_stages": 2, "remat": "full"}
    assert_trains_as_on_one_device(looped.plain(style, layers=3), optax.sgd(1), **pins)


@pytest.mark.parametrize(
    ("model", "found", "pins"),
    [
        (looped.decoder, [4], {"microbatches": 2, "sequence_parallel": True}),
        pytest.param(lambda: looped.decoder(rate=0.2), [4], {}, id="dropout"),
        pytest.param(looped.alternating, [4], {"microbatches": 2}, marks=pytest.mark.slow),
        pytest.param(looped.translator, [2, 3], {"microbatches": 2}, marks=pytest.mark.slow),
        pytest.param(looped.resnet, [2, 2], {}, marks=pytest.mark.slow),
    ],
)
def test_a_flax_model_matches_one_device_under_fsdp_tp_and_pp(model, found, pins):
    job = job_of(model(), fsdp=2, tp=2, pp=2, **pins)
    assert stacks(job) == found
    assert job.verify().ok


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (looped.alternating, "4 layers in a pattern of 2"),
        (looped.translator, "2 layers that are alike, and then 3 layers that are alike"),
    ],
)
def test_the_plan_says_what_it_found(model, words):
    assert words in str(job_of(model(), fsdp=2).plan)


def test_blocks_that_are_found_run_on_halves_of_their_rows_where_collectives_are_ordered():
    job = job_of(looped.decoder(2), device=hardware_file(orders_collectives=True), fsdp=2, tp=2)
    assert job._program.layout.block_parts == 2
    assert job.verify().ok


def test_a_stacks_shardings_are_printed_once_and_are_given_for_each_of_the_users_paths():
    shallow, deep = (job_of(looped.decoder(layers), tp=2).plan for layers in (2, 6))
    assert str(deep).count("\n") == str(shallow).count("\n")
    assert "blocks.{0..5}.qkv.kernel" in str(deep)
    assert "blocks.{0..5}.qkv.kernel" in deep._repr_html_()
    own = deep.to_dict()["shardings"]["blocks.5.qkv.kernel"]
    assert (own["shape"], own["spec"], own["pieces"]) == ([32, 96], [[], ["tp"]], [32, 32, 32])


@pytest.mark.parametrize("style", ["loop", "scan"])
def test_the_step_has_as_many_matmuls_and_about_as_many_lines_at_any_depth(style):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))
    texts = [job_of(looped.plain(style, n), optimizer, fsdp=2)._program.lowered().as_text() for n in (4, 32)]
    assert texts[0].count("dot_general") == texts[1].count("dot_general")
    assert texts[1].count("\n") < 1.01 * texts[0].count("\n")


def test_masks_and_random_bits_are_made_in_the_block_so_full_remat_keeps_only_the_stream():
    def loss(params, x, key):
        masks = [jax.random.bernoulli(own, 0.9, (*x.shape, 64)).mean(-1) for own in jax.random.split(key, len(params))]
        for layer, mask in zip(params, masks):
            x = looped.block(layer, x * mask)
        return x.mean()

    def activations(layers):
        case = Case(lambda key: [looped.layer_weights(key)] * layers, loss, X)
        return job_of(case, remat="full").plan.to_dict()["memory_bytes"]["activations"]

    assert activations(6) - activations(4) == 2 * X.nbytes


def test_layers_of_spmdplan_nn_keep_their_kernels_in_a_block_that_is_found():
    def loss(params, x, key):
        for layer in params:
            heads = looped.block(layer, x).reshape(*x.shape[:2], 2, 4)
            x = x + nn.causal_attention(heads, heads, heads).reshape(x.shape)
        return jnp.square(x).mean()

    job = job_of(Case(lambda key: looped.plain(layers=2).init(key)["layers"], loss, X), dp=2, pp=2, microbatches=2)
    assert (stacks(job), job.plan.to_dict()["kernels"]) == ([2], ["blockwise attention"])
    assert job.verify().ok


def test_a_looped_model_that_asks_for_cudnn_is_planned_with_it_and_runs_without_a_gpu():
    def case(dtype):
        def attending(layer, x):
            heads = (x @ layer["fused"]).astype(dtype).reshape(*x.shape[:2], 4, 8)
            mixed = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True, implementation="cudnn")
            return x + mixed[..., :4].reshape(*x.shape[:2], 16) @ layer["down"]

        return with_loss(lambda params, x, _: jnp.square(looped.LOOPS["loop"](params["layers"], x, attending)).mean())

    planned = job_of(case("bfloat16"), device="h100", tp=2, pp=2, microbatches=2)
    assert (stacks(planned), planned.plan.to_dict()["kernels"]) == ([4], ["cudnn attention"])
    assert job_of(case("float32"), tp=2, pp=2, microbatches=2).verify().ok


def with_loss(change):
    case = looped.plain()
    return case._replace(loss=lambda params, x, key: change(params, x, lambda params: case.loss(params, x, key)))


def test_each_layer_makes_the_penalty_on_its_own_weights_and_microbatches_count_it_once():
    def penalized(params, x, loss):
        return loss(params) + 0.1 * optax.tree.norm(params)

    job, _ = assert_trains_as_on_one_device(with_loss(penalized), optax.sgd(1), dp=2, pp=2, microbatches=2)
    assert stacks(job) == [4]
    assert "may change the result" not in notes(job)


def printing(params, x, loss):
    jax.debug.print("{}", x.sum(), ordered=False)
    return loss(params)


def every_hidden_state(params, x, loss):
    seen = []
    for layer in params["layers"]:
        x = looped.block(layer, x)
        seen.append(x.argmax(-1))
    return x.mean(), seen


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda params, x, loss: loss(params | {"layers": params["layers"][:1]}), "no two layers in a row are alike"),
        (lambda params, x, loss: loss(params | {"layers": params["layers"][:1] * 3}), "no weights of their own"),
        (lambda params, x, loss: loss(params) + (x * params["layers"][1]["scale"]).mean(), "read outside its layer"),
        (printing, "side effects"),
        (every_hidden_state, "not floating-point"),
    ],
)
def test_a_model_with_no_sure_stack_is_planned_whole_and_says_why(change, reason):
    job = job_of(with_loss(change), fsdp=2)
    assert job.plan.to_dict()["stacks"] == []
    assert reason in notes(job)
    with pytest.raises(spmdplan.InputError, match=reason):
        job_of(with_loss(change), pp=2)


def test_a_chain_of_single_matmuls_is_left_as_it_is_where_tp_gains_by_that():
    x = jax.ShapeDtypeStruct((64, 8192), "f4")
    model = linen.Sequential([layer for _ in range(4) for layer in (linen.Dense(8192), jnp.tanh)])
    case = Case(lambda key: model.init(key, jnp.zeros(x.shape)), lambda v, x, key: model.apply(v, x).mean(), x)
    job = job_of(case, device="h100", tp=8)
    assert (stacks(job), job.plan.to_dict()["shardings"]["params.layers_2.kernel"]["spec"]) == ([], [["tp"], []])
    assert stacks(job_of(case, device="h100", pp=4, microbatches=4)) == [4]


def test_a_pinned_rule_may_still_name_a_dimension_of_one_layer():
    case = looped.plain(layers=6)
    assert stacks(job_of(case, fsdp=2, rules={"axis1": "fsdp"})) == [6]
    assert "single layers" in notes(job_of(case, fsdp=2, rules={"axis9": "fsdp"}))


def test_the_step_traces_the_loss_as_it_is_when_the_step_is_first_called():
    scale = [1.0]
    case = with_loss(lambda params, x, loss: scale[0] * loss(params))
    job = job_of(case)
    scale[0] = 10.0
    assert job.step(job.init(KEY), X)[1]["loss"] == pytest.approx(float(case.loss(case.init(KEY), X, None)), rel=1e-5)


def test_a_derivative_that_closes_over_a_traced_array_is_trained_as_written():
    def gated(params, x, loss):
        gate = x[0, 0, :4]
        return loss(params | {"out": stock.with_derivative(lambda dy: dy * gate)(params["out"])})

    job, _ = assert_trains_as_on_one_device(with_loss(gated), optax.sgd(1), fsdp=2)
    assert "closes over a traced array" in notes(job)


@pytest.mark.parametrize("layers", [1, 4])
def test_a_checkpoint_outside_the_stacks_stays(layers):
    case = looped.plain(layers=layers)

    def loss(params, x, key):
        head = jax.checkpoint(lambda x, out: jax.scipy.special.erf(jnp.cos(x @ out)).mean())
        return head(looped.LOOPS["loop"](params["layers"], x), params["out"])

    job = job_of(case._replace(loss=loss), tp=2)
    assert stacks(job) == [4] * (layers > 1)
    assert job._program.lowered().as_text().count("stablehlo.cosine") == 2


def test_layers_that_draw_from_rbg_keys_take_microbatches_but_no_pipeline():
    def loss(params, x, key):
        for layer, own in zip(params["layers"], jax.random.split(key, 4)):
            x = looped.block(layer, x) * jax.random.bernoulli(own, 0.8, x.shape)
        return x.mean()

    case = looped.plain()._replace(loss=loss)
    with jax.default_prng_impl("rbg"):
        with pytest.raises(spmdplan.InputError, match="every stage would draw from the first"):
            job_of(case, pp=2)
        job = job_of(case, microbatches=2)
        state = job.init(jax.random.key(0))
        params, key = job.params(state), jax.random.fold_in(jax.random.wrap_key_data(state.key), 0)
        halves = [loss(params, X[at::2], jax.random.fold_in(key, at)) for at in range(2)]
        assert job.evaluate(state, X)["loss"] == pytest.approx(float(sum(halves) / 2), rel=1e-5)


def test_a_pin_that_needs_the_stack_is_kept_though_the_entry_is_heavy():
    def loss(params, x, key):
        wide = jnp.tanh(x @ params["wide"])
        scores = jnp.einsum("bse,bte->bst", wide, wide)
        return looped.LOOPS["loop"](params["layers"], scores @ (wide @ params["wide"].T)).mean()

    case = Case(lambda key: looped.plain().init(key) | {"wide": jnp.ones((8, 512))}, loss, X)
    assert stacks(job_of(case, tp=2, sequence_parallel=True)) == [4]


@pytest.mark.parametrize("layers", [1, 2])
def test_the_plan_takes_the_place_of_constraints_to_the_users_own_mesh(layers):
    case, own = (
        looped.plain(layers=layers),
        jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data")),
    )

    def constrained(to):
        def block(layer, x):
            return looped.block(layer, jax.lax.with_sharding_constraint(x, to))

        return case._replace(loss=lambda params, x, key: looped.LOOPS["loop"](params["layers"], x, block).mean())

    assert job_of(constrained(own), fsdp=4).verify().ok
    with pytest.raises(spmdplan.InputError, match="take the constraint out"):
        job_of(constrained(own.spec))


def test_op_by_op_the_users_own_code_sees_values():
    case, seen = looped.plain(layers=2), []
    job = job_of(case._replace(loss=lambda params, x, key: (seen.append(x), case.loss(params, x, key))[1]))
    state = job.init(KEY)
    with jax.disable_jit():
        loss = job.step(state, X)[1]["loss"]
    assert stacks(job) == [2]
    assert not isinstance(seen[-1], jax.core.Tracer)
    assert loss == pytest.approx(float(case.loss(case.init(KEY), X, None)), rel=1e-5)


def test_rates_are_in_tokens_though_no_dimension_is_named():
    for case, length in ((looped.decoder(), 8), (stock.gpt(), stock.LENGTH), (stock.vision_transformer(), 5)):
        plan = job_of(case).plan.to_dict()
        assert plan["unit"] == "tokens"
        assert plan["tokens_per_second_per_device"] * plan["step_seconds"] == pytest.approx(stock.ROWS * length)
    assert job_of(looped.resnet()).plan.to_dict()["unit"] == "rows"


def test_sequence_parallelism_halves_the_stream_and_sends_what_the_plan_says():
    plain, split = (job_of(looped.decoder(), tp=2, remat="full", sequence_parallel=own) for own in (False, True))
    held = [job.plan.to_dict()["memory_bytes"]["activations"] - looped.decoder().batch.nbytes for job in (plain, split)]
    assert held[1] == held[0] / 2
    assert split.audit().ok


def test_a_scanned_70b_model_is_gathered_by_layer_and_needs_no_tp_between_nodes():
    def block(x, w):
        h = x.astype("bfloat16")
        h = (jax.nn.silu(h @ w["gate"].astype(h.dtype)) * (h @ w["up"].astype(h.dtype))) @ w["down"].astype(h.dtype)
        return x + h, None

    def init(key):
        shapes = {"gate": (80, 8192, 28672), "up": (80, 8192, 28672), "down": (80, 28672, 8192)}
        return {name: jnp.zeros(shape) for name, shape in shapes.items()}

    def loss(params, x, key):
        return jax.lax.scan(jax.checkpoint(block), x, params)[0].astype("f4").mean()

    x, cluster = jax.ShapeDtypeStruct((256, 4096, 8192), "bfloat16"), {"device": "h100", "devices": 32}
    plan = spmdplan.parallelize(init, loss, optax.adamw(1e-4), x, cluster).plan.to_dict()
    assert plan["fits"]
    assert "tp" not in plan["crosses_network"]
    assert plan["mfu"] > 0.5

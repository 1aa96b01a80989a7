"""Generated models whose layers differ in one small way. Whatever is found in them must have `jax.grad`'s gradient."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from spmdplan.checks.verify import gradient_errors
from spmdplan.model.found.objective import FoundObjective
from spmdplan.model.objective import Objective
from support.looped import KEY, X, assert_trains_as_on_one_device, stacks
from support.stock import Case, with_derivative

pytestmark = pytest.mark.every_jax

WIDE = np.random.default_rng(2).normal(size=(2, 6, 200)).astype("f4")  # too large to be kept in a table by layer


def with_tangent(factor):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (primals[0], tangents[0] * factor))
    return same


def in_scan(change):
    return lambda h: jax.lax.scan(lambda h, _: (change(h), None), h, length=2)[0]


# Each changes a layer's hidden state `h` in one way if `odd`, and in a like way if not. `seen` has every layer's input.
TWISTS = {
    "literal": lambda h, odd, **_: h * (0.5 if odd else 0.7),
    "small constant": lambda h, odd, **_: h * (np.arange(8, dtype="f4") + odd) / 8,
    "large constant": lambda h, odd, **_: h * jnp.mean(WIDE[int(odd)], -1)[:, None],
    "sliced constant": lambda h, odd, **_: h * jnp.linspace(1, 2, 4)[1 + odd],
    "power": lambda h, odd, **_: jnp.tanh(h) ** (3 if odd else 2),
    "function": lambda h, odd, **_: (jnp.sin if odd else jnp.tanh)(h),
    "operand order": lambda h, odd, x, **_: h - x if odd else x - h,
    "inner wiring": lambda h, odd, **_: (lambda a, b: a * (a if odd else b) + b)(jnp.sin(h), jnp.cos(h)),
    "axis": lambda h, odd, **_: jax.nn.softmax(h, 1 if odd else 2),
    "stopped gradient": lambda h, odd, x, **_: h + (jax.lax.stop_gradient if odd else jnp.copy)(x) / 2,
    "vjp closure": lambda h, odd, **_: with_derivative(lambda dy: dy * (2.0 if odd else 3.0))(h),
    "vjp array": lambda h, odd, **_: with_derivative(lambda dy: dy * (np.arange(8, dtype="f4") + odd) / 8)(h),
    "jvp closure": lambda h, odd, **_: with_tangent(2.0 if odd else 3.0)(h),
    "vjp in a scan": lambda h, odd, **_: in_scan(with_derivative(lambda dy: dy * (1.5 if odd else 0.5)))(h),
    "jit constant": lambda h, odd, **_: jax.jit(lambda h: h * jnp.asarray(np.full(8, 1 + odd, "f4")))(h),
    "scan literal": lambda h, odd, **_: in_scan(lambda h: h * (0.9 if odd else 1.1))(h),
    "scan constant": lambda h, odd, **_: in_scan(jax.jit(lambda h: h * np.full(8, 1 + odd / 4, "f4")))(h),
    "cond": lambda h, odd, **_: jax.lax.cond(h.size > 0, lambda h: h * (2.0 if odd else 0.5), jnp.sin, h),
    "remat constant": lambda h, odd, **_: jax.checkpoint(lambda h: h * np.full(8, 1 + odd, "f4"))(h),
    "first input": lambda h, odd, seen, **_: h + seen[-1 if odd else 0] / 2,
    "earlier input": lambda h, odd, seen, **_: h + seen[-2:][0 if odd else -1] / 2,
    "second input": lambda h, odd, seen, **_: h + seen[: 2 + odd][-1] / 2,
    "shared weight": lambda h, odd, layers, own, **_: h * (layers[0] if odd else own)["scale"],
    "other weight": lambda h, odd, own, **_: h * own["shift" if odd else "scale"],
    "transposed weight": lambda h, odd, own, **_: h @ (own["mix"].T if odd else own["mix"].copy()),
    "outer weight": lambda h, odd, params, **_: h * params["gains"][int(odd)],
    "batch leaf": lambda h, odd, batch, **_: h * batch["b" if odd else "a"],
    "mask": lambda h, odd, **_: jnp.einsum("st,bte->bse", jnp.tri(6, k=-int(odd)), h) / 3,
    "key": lambda h, odd, key, seen, **_: h * jax.random.uniform(jax.random.fold_in(key, odd or len(seen)), h.shape),
    "rate": lambda h, odd, key, **_: h * jax.random.bernoulli(key, 0.5 if odd else 0.9, h.shape),
    "side loss": lambda h, odd, sides, **_: (sides.append(jnp.square(h).mean() * (1 + odd)), h)[1],
    "lone side loss": lambda h, odd, sides, **_: (sides.extend([jnp.abs(h).mean()] * odd), h)[1],
}


def generated(twist, seed):
    """The odd layers are one, all from one on, every other, or none. A second twist is the same in all layers."""
    rng = random.Random(f"{twist}{seed}")
    depth = rng.randint(3, 6)
    at = rng.randrange(depth)
    odd = [{at}, set(range(at, depth)), set(range(at % 2, depth, 2)), set()][seed % 4]
    also, has_embedding = TWISTS[rng.choice(sorted(TWISTS))], rng.random() < 0.5

    def init(key):
        def weights(key):
            shapes = {"up": (8, 12), "down": (12, 8), "mix": (8, 8), "scale": (8,), "shift": (8,)}
            return {k: jax.random.normal(own, s) / 3 for own, (k, s) in zip(jax.random.split(key, 5), shapes.items())}

        first, *others = map(weights, jax.random.split(key, depth + 1))
        return {"first": first["mix"], "gains": [first["scale"], first["shift"]], "layers": others}

    def loss(params, batch, key):
        x, seen, sides = batch["a"] @ params["first"] if has_embedding else batch["a"], [], []
        for index, own in enumerate(params["layers"]):
            seen.append(x)
            given = {"x": x, "own": own, "layers": params["layers"], "params": params, "batch": batch, "key": key}
            h = jnp.tanh(x @ own["up"]) @ own["down"]
            h = TWISTS[twist](h, index in odd, seen=seen, sides=sides, **given)
            x = jnp.tanh(x + also(h, False, seen=seen, sides=sides, **given))
        return jnp.square(x - batch["b"]).mean() + sum(sides)

    return Case(init, loss, {"a": X, "b": X[::-1].copy()}), depth


def loss_by_parts(found, weights, batch, key):
    """What the step computes, with no mesh and no tick table."""
    keying, stream = found.keying({}, batch), None
    keys = jax.tree.map(lambda x: x[0], keying.for_microbatches(key[None]))
    if found.stacks:
        stream = found.entry(weights, batch, keying.entry(keys))
    for number, stack in enumerate(found.stacks):

        def layer(stream, given, number=number, stack=stack):
            return stack.layer(lambda block: block)(given[1], stream, batch, keying.layer(keys, number, given[0]))

        stream, _ = jax.lax.scan(layer, stream, (jnp.arange(stack.layers), {p: weights[p] for p in stack.paths}))
    return found.exit(weights, {}, stream, batch, keying.exit(keys))[0]


def check(twist, seed):
    case, depth = generated(twist, seed)
    written = Objective(case.init, case.loss, optax.sgd(1), case.batch, None)
    found = FoundObjective(written, cuts_fused=True)
    rng = np.random.default_rng(seed)
    arrays = {path: rng.normal(0, 0.4, x.shape).astype("f4") for path, x in written.shapes.items()}

    @jax.jit
    def both(arrays):
        by_parts = jax.grad(lambda arrays: loss_by_parts(found, found.held(arrays), case.batch, KEY))(arrays)
        return by_parts, jax.grad(lambda arrays: case.loss(written.params(arrays), case.batch, KEY))(arrays)

    assert max(gradient_errors(*both(arrays)).values()) < 1e-4
    return sum(stack.layers for stack in found.stacks if stack.blocks), depth


@pytest.mark.parametrize("twist", TWISTS)
def test_a_layer_that_only_looks_like_the_others_keeps_its_own_gradient(twist):
    check(twist, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("twist", TWISTS)
def test_layers_that_change_midway_or_alternate_keep_their_own_gradients(twist, seed):
    check(twist, seed)


def uniform(twist, depth=4):
    """Every layer has the twist, and differs from the others in whether it is odd."""

    def loss(params, batch, key):
        x, seen, sides = jnp.tanh(batch["a"] @ params["first"]), [], []
        for index, own in enumerate(params["layers"]):
            seen.append(x)
            h = jnp.tanh(x @ own["up"]) @ own["down"]
            x = x + twist(h, index, x=x, seen=seen, sides=sides, params=params, batch=batch, key=key)
        return jnp.square(x).mean() + sum(sides)

    case, _ = generated("literal", 0)
    return Case(
        lambda key: case.init(key) | {"layers": [case.init(k)["layers"][0] for k in jax.random.split(key, depth)]},
        loss,
        case.batch,
    )


def all_that_may_differ(h, index, seen, sides, params, key, **_):
    """A constant and a key of its own, a weight and an activation that all share, and a side loss."""
    sides.append(jnp.square(h).mean())
    kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - index / 8, h.shape)
    return h * kept * params["gains"][0] / (index + 2) + seen[0] / 4


def test_layers_with_their_own_constants_and_keys_are_one_stack_and_train_as_written_in_a_pipeline():
    job, _ = assert_trains_as_on_one_device(uniform(all_that_may_differ), optax.sgd(1), fsdp=2, pp=2)
    assert stacks(job) == [4]


def test_a_side_loss_that_starts_from_a_constant_allows_microbatches():
    def with_side_loss(h, index, sides, params, **_):
        sides[:] = [next(iter(sides), 0.0) + jnp.square(h).mean()]
        return h * params["gains"][0]

    job, _ = assert_trains_as_on_one_device(uniform(with_side_loss), optax.sgd(1), dp=2, pp=2, microbatches=2)
    assert stacks(job) == [4]
    assert "may change the result" not in str(job.plan)

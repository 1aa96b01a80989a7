"""The layer's plain formula, against one that is written token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from spmdplan import InputError, nn

X = np.random.default_rng(0).normal(size=(2, 12, 8)).astype(np.float32)
GROUPED = {"scores": "sigmoid", "groups": 4, "groups_per_token": 2, "group_best": 2, "scale": 2.5, "bias": True}


def layer(per_token=3, **options):
    made = nn.Experts(nn.Scope(jax.random.key(0)), 8, 5, 12, per_token, std=0.5, **options)
    if options.get("bias"):
        made.bias.set_value(jnp.cos(jnp.arange(12.0)) / 4)
    return made


def by_token(experts, scores="softmax", groups=1, groups_per_token=1, group_best=1, capacity_factor=None, **options):
    own = {name: np.float64(x.get_value()) for name, x in vars(experts).items() if isinstance(x, nnx.Variable)}

    def feed_forward(x, gate, up, down):
        return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down

    y, balance, counts = np.zeros(X.shape), [], np.zeros((len(X), 12))
    for row, tokens in enumerate(X):
        logits = tokens @ own["router"]
        shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        shares = 1 / (1 + np.exp(-logits)) if scores == "sigmoid" else shares
        for at, (x, score) in enumerate(zip(tokens, shares)):
            ranked = (score + own.get("bias", 0)).reshape(groups, -1)
            ranked[np.argsort(-np.sort(ranked)[:, -group_best:].sum(1))[groups_per_token:]] = -np.inf
            chosen = np.argsort(-ranked.ravel())[:3]
            counts[row, chosen] += 1
            factor = options.get("scale", 1) / (score[chosen].sum() if options.get("normalize", True) else 1)
            for e in chosen:
                if not capacity_factor or counts[row, e] <= np.ceil(capacity_factor * 12 * 3 / 12):
                    y[row, at] += factor * score[e] * feed_forward(x, own["gate"][e], own["up"][e], own["down"][e])
        balance.append(12 * (counts[row] / 12) @ (shares / shares.sum(-1, keepdims=True)).mean(0))
    if "shared_up" in own:
        y += feed_forward(X, own["shared_gate"], own["shared_up"], own["shared_down"])
    return y, balance, counts.sum(0) / counts.sum(0).mean()


@pytest.mark.parametrize(
    "options", [{}, {"normalize": False, "shared_ffn": 7}, GROUPED, {"capacity_factor": 0.9}], ids=str
)
def test_the_result_the_balance_and_the_load_are_those_of_each_token_by_itself(options):
    experts = layer(**options)
    y, routing = nnx.jit(lambda experts: experts(X))(experts)
    for found, wanted in zip((y, *routing), by_token(experts, **options)):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_padding_changes_no_real_token_and_no_balance_and_an_empty_row_has_none():
    experts, mask = layer(), np.arange(12) < np.array([[7], [0]])
    (y, routing), (alone, wanted) = jax.jit(experts.__call__)(X, mask), jax.jit(experts.__call__)(X[:1, :7])
    np.testing.assert_allclose(y[0, :7], alone[0], atol=1e-6)
    assert not np.asarray(y)[~mask].any()
    np.testing.assert_allclose(routing.balance, [wanted.balance[0], 0], rtol=1e-6)


def test_sigmoid_scores_near_minus_60_still_add_up_to_1_and_have_finite_gradients():
    experts, x = layer(scores="sigmoid"), np.concatenate([np.ones((2, 12, 1)), X[..., 1:]], -1, dtype=np.float32)
    experts.router.set_value((experts.router.get_value() / 1000).at[0].set(-60))

    def loss(experts):
        y, routing = experts(x)
        return y.sum() + routing.balance.mean(), routing.balance

    gradients, balance = nnx.jit(nnx.grad(loss, has_aux=True))(experts)
    np.testing.assert_allclose(balance, 3, rtol=0.01)  # every probability is near 1/12, so it is the number of choices
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(gradients["router"].get_value()).max() > 1e-3


def test_the_bias_moves_against_the_load_keeps_its_mean_and_ignores_rounding():
    experts = nn.Experts(nn.Scope(jax.random.key(0)), 8, 5, 4, 1, bias=True)
    experts.rebalance(jnp.array([2, 0.5, 0.5, 1 + 2e-7]), rate=0.4)
    np.testing.assert_allclose(experts.bias.get_value(), [-0.5, 0.3, 0.3, -0.1], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer(13), "per_token = 13 is out of range; use 1 to 12"),
        (
            lambda: layer(4, groups=4, groups_per_token=1),
            "per_token = 4 is out of range, with 4 groups of 3; use 1 to 3",
        ),
        (lambda: layer(activation="gelu"), "must be a function, such as jax.nn.gelu"),
        (lambda: nn.Experts(nnx.Rngs(0), 8, 5, 4, 1), r"takes an nn\.Scope\(key\) first, not a Rngs"),
        (lambda: layer(groups=5), "groups = 5 does not divide the 12 experts"),
        (lambda: layer(scores="tanh"), 'use "softmax" or "sigmoid"'),
        (lambda: layer(capacity_factor=0), "capacity_factor = 0 must be above 0"),
        (lambda: layer()(X[0]), r"takes \[batch, length, 8\]"),
        (lambda: layer()(X, np.ones(12)), r"a mask of shape \(2, 12\)"),
        (lambda: layer().rebalance(np.ones(12)), "bias=True"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()

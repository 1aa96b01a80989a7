"""Layers for models that name their dimensions and know nothing else about sharding."""

from spmdplan.model.keys import fold_keys
from spmdplan.nn.attention import causal_attention
from spmdplan.nn.embedding import embed
from spmdplan.nn.experts import Experts, Routing
from spmdplan.nn.feed_forward import FeedForward, residual
from spmdplan.nn.hub import HubFormat, HubTensor
from spmdplan.nn.language_model import LANGUAGE_MODEL_STAGES, LanguageModel, Sizes
from spmdplan.nn.linear import add_bias, combine, project
from spmdplan.nn.loss import cross_entropy
from spmdplan.nn.norms import LayerNorm, RMSNorm
from spmdplan.nn.parameters import Scope
from spmdplan.nn.tokens import dropout, positions, rotate
from spmdplan.ops.names import named

__all__ = [
    "LANGUAGE_MODEL_STAGES",
    "Experts",
    "FeedForward",
    "HubFormat",
    "HubTensor",
    "LanguageModel",
    "LayerNorm",
    "RMSNorm",
    "Routing",
    "Scope",
    "Sizes",
    "add_bias",
    "causal_attention",
    "combine",
    "cross_entropy",
    "dropout",
    "embed",
    "fold_keys",
    "named",
    "positions",
    "project",
    "residual",
    "rotate",
]

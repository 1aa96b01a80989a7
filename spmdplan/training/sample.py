"""Continues a prompt. It keeps no cache of keys and values: it is for a look at a checkpoint, not for serving."""

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.config.schema import Sampling
from spmdplan.data.tokenizer import Tokenizer
from spmdplan.errors import InputError
from spmdplan.nn.language_model import LanguageModel
from spmdplan.nn.loss import logits

_SHORTEST_ROW = 64


@jax.jit
def _next_logits(model: LanguageModel, tokens: jax.Array, last: jax.Array) -> jax.Array:
    x = jax.lax.dynamic_slice_in_dim(model.stream(tokens), last, 1, axis=1)
    return logits(*model.unembed(x), model.logit_soft_cap)[0, 0].astype(jnp.float32)


def continued(
    model: LanguageModel, tokenizer: Tokenizer, prompt: str, vocab: int, context: int, table: Sampling
) -> str:
    """The prompt and what follows it. The model sees the last `context` tokens, and an end token stops it."""
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text") from None
    given = tokenizer.encode([prompt])[0].tolist()
    ids = [*tokenizer.opening, *given] or [_first_id(tokenizer)]
    if max(ids) >= vocab:
        raise InputError(f"the prompt has token id {max(ids)}, which is beyond model.vocab = {vocab}")
    rng = np.random.default_rng(table.seed)
    made: list[int] = []
    for _ in range(table.tokens):
        seen = [*ids, *made][-context:]
        power_of_two = 1 << (len(seen) - 1).bit_length()  # so that only a few lengths are compiled
        length = min(max(_SHORTEST_ROW, power_of_two), context)
        row = np.pad(np.array([seen], np.int32), [(0, 0), (0, length - len(seen))])
        scores = np.asarray(_next_logits(model, row, np.int32(len(seen) - 1)), np.float64)[: tokenizer.size]
        chosen = int(np.argmax(scores + table.temperature * rng.gumbel(size=len(scores))))
        if chosen == tokenizer.end:
            break
        made.append(chosen)
    return tokenizer.decode([*given, *made])


def _first_id(tokenizer: Tokenizer) -> int:
    """What the model sees in place of an empty prompt: the end of a document, or else of a line."""
    return tokenizer.encode(["\n"])[0][0] if tokenizer.end is None else tokenizer.end

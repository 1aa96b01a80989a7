"""Continues a prompt. It keeps no cache of keys and values: it is for a look at a checkpoint, not for serving."""

from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.config.load import Config
from spmdplan.config.schema import Sampling
from spmdplan.data.responses import Responses
from spmdplan.data.template import Template
from spmdplan.data.tokenizer import Tokenizer
from spmdplan.errors import InputError
from spmdplan.nn.language_model import LanguageModel
from spmdplan.nn.loss import logits

_SHORTEST_ROW = 64


@jax.jit
def _next_logits(model: LanguageModel, tokens: jax.Array, last: jax.Array) -> jax.Array:
    x = jax.lax.dynamic_slice_in_dim(model.stream(tokens), last, 1, axis=1)
    return logits(*model.unembed(x), model.logit_soft_cap)[0, 0].astype(jnp.float32)


def continued(model: LanguageModel, tokenizer: Tokenizer, prompt: str, config: Config, table: Sampling) -> str:
    """The prompt and what follows it, as far as an end token."""
    given = tokenizer.encode([_checked(prompt)])[0]
    ids = [*tokenizer.missing_opening(given).tolist(), *given.tolist()] or [_first_id(tokenizer)]
    return tokenizer.decode([*given.tolist(), *_drawn(model, tokenizer, ids, [tokenizer.end], config, table)])


def answered(
    model: LanguageModel,
    tokenizer: Tokenizer,
    template: Template,
    prompt: str,
    end_ids: Collection[int],
    config: Config,
    table: Sampling,
) -> str:
    """The response to a user's message. Where no token ends a turn, the text that the template puts there does."""
    text = template.render([{"role": "user", "content": _checked(prompt)}], prompts=True)
    closing = "" if end_ids else (Responses(template, tokenizer.special_tokens).closing or "").strip()
    ids = tokenizer.locate([text])[0].ids.tolist() or [_first_id(tokenizer)]
    made: list[int] = []
    for chosen in _drawn(model, tokenizer, ids, [*end_ids, tokenizer.end], config, table):
        made.append(chosen)
        if closing and closing in (so_far := tokenizer.decode(made)):
            return so_far.partition(closing)[0]
    return tokenizer.decode(made)


def _checked(prompt: str) -> str:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text") from None
    return prompt


def _drawn(
    model: LanguageModel, tokenizer: Tokenizer, ids: list[int], ends: list[int | None], config: Config, table: Sampling
) -> Iterator[int]:
    """The tokens that follow `ids`. The model sees as many as a row holds."""
    vocab, context = config.model.sizes.vocab, config.data.seq_len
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
        if chosen in ends:
            break
        made.append(chosen)
        yield chosen


def _first_id(tokenizer: Tokenizer) -> int:
    """What the model sees in place of an empty prompt: the end of a document, or else of a line."""
    return tokenizer.encode(["\n"])[0][0] if tokenizer.end is None else tokenizer.end

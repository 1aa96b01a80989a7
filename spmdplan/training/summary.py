"""What a run says of its examples before it compiles."""

import itertools
from collections.abc import Iterator

import numpy as np

from spmdplan.data.packing import Packed
from spmdplan.data.tokenizer import Tokenizer

_SHOWN_CHARACTERS, _SHOWN_PARTS = 400, 8


def example_lines(packed: Packed, tokenizer: Tokenizer, unused_text: str | None) -> Iterator[str]:
    tally, findings = packed.tally, packed.examples.findings
    yield (
        f"{packed.name}: {tally.examples:,} examples in {len(packed):,} rows, which are "
        f"{tally.tokens / (len(packed) * packed.length):.1%} full. {tally.trained_tokens:,} of their {tally.tokens:,} "
        f"tokens are trained. Cut to data.seq_len = {packed.length}: {tally.cut:,}. "
        f"Left out with no response: {tally.without_response:,}."
    )
    if tally.cut_before_response:
        yield f"Warning: the cut leaves no response in {tally.cut_before_response:,}, which are left out too."
    if unused_text:
        yield f'The records have {unused_text!r} too. To train on that as text, set data.text_field = "{unused_text}".'
    if findings.unshown_calls:
        yield f"Warning: the chat template prints no tool calls. Examples that have some: {findings.unshown_calls:,}."
    if findings.odd_role:
        yield f'Warning: {findings.odd_role} is not a usual role. Only what "assistant" says is a response.'
    if not findings.end_ids:
        yield "Warning: no special token ends the responses, so the model is not taught to stop with one."
    yield f"An example, with what is trained in [[ ]]: {_marked(packed.codes_in(0)[0], tokenizer)}"


def _marked(codes: np.ndarray, tokenizer: Tokenizer) -> str:
    """No example's first token is predicted. Each part is decoded after the one before, which decides its spacing."""
    ids, flags = (codes >> 1).tolist(), [0, *(codes[1:] & 1).tolist()]
    parts, count, before = [], 0, ""
    for is_trained, run in itertools.islice(itertools.groupby(flags), _SHOWN_PARTS):
        count += len(list(run))
        through = tokenizer.decode(ids[:count], shows_special=True)
        text, before = through[len(before) :], through
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts) + (" ..." if count < len(ids) else "")

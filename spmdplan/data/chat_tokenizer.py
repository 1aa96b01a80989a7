"""Where transformers tokenizes a chat otherwise than tokenizer.json says. A tuned model is served through it."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any


def rebuilt_steps(model: Any, settings: Mapping[str, Any]) -> str | None:
    """Some classes of transformers 5 make their own steps before the merges. Returns a name for those, if so.

    Other tokenizers give these classes' names too, and transformers knows to follow their files.
    """
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name == "GPT2Tokenizer" and _steps(model.pre_tokenizer) == ["Digits", "ByteLevel"]:  # as in SmolLM
        return "bytes after a space" if settings.get("add_prefix_space") else "bytes"
    if name == "LlamaTokenizer" and _steps(model.normalizer) == ["Prepend", "Replace"]:  # as in Llama 2
        return "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    return None


def for_chats(model: Any, steps: str | None, special_tokens: Sequence[str]) -> Any:
    """transformers also never splits a token that the settings name, even if tokenizer.json does not list it."""
    from tokenizers import pre_tokenizers

    added = {own.content for own in model.get_added_tokens_decoder().values()}
    missing = [own for own in special_tokens if own not in added]
    if not missing and not steps:
        return model
    model = copy.deepcopy(model)
    if steps in ("bytes", "bytes after a space"):
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=steps != "bytes")
    elif steps:
        model.normalizer, model.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=steps, split=False)
    model.add_special_tokens(missing)
    return model


def _steps(part: Any) -> list[str]:
    described = json.loads(part.__getstate__()) if part is not None else {}
    return [step["type"] for step in described.get("pretokenizers") or described.get("normalizers") or ()]

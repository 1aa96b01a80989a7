"""How fast chats are tokenized and packed, beside `datasets` with transformers, and the memory that it takes.

    python benchmarks/chat_data.py

Each run is a process of its own with an empty cache, and its time leaves out imports and loading the tokenizer. Both
sides go from a JSON Lines file to packed rows on disk, and must agree on the count of tokens and of trained tokens.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import heading, ratio, row, table

MODEL, VOCAB, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 2048
# The model's format with its responses tagged, so that transformers finds them in one pass. spmdplan ignores the tags.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SHAPES = {"one short turn": (1, 40), "1 to 5 longer turns": (5, 160)}  # the most turns, and words in a message
CORES = len(os.sched_getaffinity(0))
PEERS = {"the tokenizer's threads": 0, "a process for each core": CORES}


def write_chats(path: Path, megabytes: float, turns: int, words: int) -> int:
    """Chats made of runs of words from Python's documentation. Returns how many."""
    from pydoc_data.topics import topics

    corpus, rng, count = " ".join(topics.values()).split(), random.Random(0), 0

    def message(role: str) -> dict[str, str]:
        start = rng.randrange(len(corpus) - words)
        return {"role": role, "content": " ".join(corpus[start : start + rng.randint(3, words)])}

    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            messages = [message(role) for role in ("user", "assistant") * rng.randint(1, turns)]
            file.write(json.dumps({"messages": messages}).encode() + b"\n")
            count += 1
    return count


def ours(path: Path, scratch: Path) -> dict[str, Any]:
    from spmdplan.config.load import load
    from spmdplan.training.feed import Feed

    (scratch / "chat.jinja").write_text(TEMPLATE)
    model = {"family": "llama", "layers": 1, "hidden": 8, "heads": 1, "ffn": 8, "vocab": VOCAB}
    data = {"eval_path": str(path), "tokenizer": MODEL, "chat_template": str(scratch / "chat.jinja")}
    data |= {"seq_len": SEQ_LEN, "mask_documents": True}
    feed = Feed(load({"model": model, "data": data, "train": {"global_batch": 1}}))
    feed.sources.tokenizer()
    start = time.perf_counter()
    [part] = feed.held_out()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "rows": len(part), "tokens": part.tally.tokens, "trained": part.tally.trained_tokens}


def theirs(path: Path, scratch: Path, processes: int) -> dict[str, Any]:
    """Neither library packs, so the rows are chosen by spmdplan's function and joined by Arrow."""
    import datasets
    import pyarrow
    import transformers
    from pyarrow import compute

    from spmdplan.data.packing import best_fit

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE

    def tokenized(batch: dict[str, Any]) -> dict[str, Any]:
        options = {"truncation": True, "max_length": SEQ_LEN + 1, "tokenizer_kwargs": {"return_attention_mask": False}}
        return dict(tokenizer.apply_chat_template(batch["messages"], return_assistant_tokens_mask=True, **options))

    def packed(batch: Any) -> Any:
        rows = best_fit((compute.list_value_length(batch["input_ids"]).to_numpy() - 1).tolist(), SEQ_LEN)
        batch, edges = batch.take([at for own in rows for at in own]), [0]
        for own in rows:
            edges.append(edges[-1] + len(own))
        names = batch.column_names
        return pyarrow.table(
            {name: pyarrow.ListArray.from_arrays(edges, batch[name].combine_chunks()) for name in names}
        )

    start = time.perf_counter()
    chats = datasets.Dataset.from_json(str(path), cache_dir=str(scratch))
    # With a fingerprint given, the tokenizer is not hashed.
    ids = chats.map(tokenized, batched=True, remove_columns="messages", num_proc=processes or None, new_fingerprint="a")
    rows = ids.with_format("arrow").map(packed, batched=True, batch_size=8192, new_fingerprint="b")
    seconds = time.perf_counter() - start
    masks = compute.list_flatten(ids.data["assistant_masks"])
    return {
        "seconds": seconds,
        "rows": len(rows),
        "tokens": len(masks) - len(ids),
        "trained": compute.sum(masks).as_py(),
    }


def measured(path: Path, processes: int | None = None) -> dict[str, Any]:
    """spmdplan's run, or with `processes` the peer's."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, "--worker", json.dumps([str(path), scratch, processes])]
        hub = os.environ.get("HF_HOME") or str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        settings = {"XDG_CACHE_HOME": scratch, "HF_HOME": os.path.expanduser(hub), "JAX_PLATFORMS": "cpu"}
        settings["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
        return json.loads(subprocess.check_output(command, env=os.environ | settings).splitlines()[-1])


def work(path: str, scratch: str, processes: int | None) -> None:
    result = ours(Path(path), Path(scratch)) if processes is None else theirs(Path(path), Path(scratch), processes)
    print(json.dumps(result | {"peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


def compare_speed(path: Path, megabytes: float, rounds: int) -> None:
    table("chats", "tokens", "rows are full", "spmdplan, s", "the peer's best setting", "its s", "times as fast")
    for shape, sizes in SHAPES.items():
        count = write_chats(path, megabytes, *sizes)
        runs = [{name: measured(path, own) for name, own in {"ours": None, **PEERS}.items()} for _ in range(rounds)]
        if len(counts := {(run["tokens"], run["trained"]) for each in runs for run in each.values()}) > 1:
            raise SystemExit(f"the counts of tokens and of trained tokens differ: {counts}")
        seconds = {name: [each[name]["seconds"] for each in runs] for name in runs[0]}
        medians = {name: statistics.median(own) for name, own in seconds.items()}
        best, first = min(PEERS, key=medians.__getitem__), runs[0]["ours"]
        facts = f"{count:,} of {shape}", f"{first['tokens']:,}", f"{first['tokens'] / first['rows'] / SEQ_LEN:.1%}"
        row(*facts, f"{medians['ours']:.1f}", best, f"{medians[best]:.1f}", ratio(seconds[best], seconds["ours"]))


def follow_memory(path: Path, megabytes: float) -> None:
    table("file, MB", "chats", "spmdplan's peak, MiB")
    for size in (megabytes, 3 * megabytes, 10 * megabytes):
        count = write_chats(path, size, *max(SHAPES.values()))
        row(f"{size:g}", f"{count:,}", f"{measured(path)['peak_mib']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(*arguments.worker)
    heading("tokenizers", "transformers", "datasets")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "memory":
            compare_speed(Path(folder, "chats.jsonl"), arguments.megabytes, arguments.rounds)
        if arguments.only != "speed":
            follow_memory(Path(folder, "chats.jsonl"), arguments.megabytes)


if __name__ == "__main__":
    main()

"""Token files, written here from their formats' descriptions and by none of the package's code."""

import struct
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from spmdplan.config.load import load
from spmdplan.training.feed import Feed
from support.tiny import config

CODES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8, "<u4": 9}


def bare(name, ids, dtype="<u2"):
    Path(name).parent.mkdir(exist_ok=True)
    np.asarray(ids, dtype).tofile(name)
    return name


def index(lengths, dtype, boundaries=None, modes=False):
    boundaries = range(len(lengths) + 1) if boundaries is None else boundaries
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(boundaries))
    arrays = np.array(lengths, "<i4"), offsets.astype("<i8"), np.array(boundaries, "<i8")
    return header + b"".join(array.tobytes() for array in arrays) + bytes(len(lengths) * modes)


def megatron(prefix, sequences, dtype="<u2", **options):
    bare(f"{prefix}.bin", np.concatenate(sequences), dtype)
    Path(f"{prefix}.idx").write_bytes(index(list(map(len, sequences)), dtype, **options))
    return prefix


def llm_c(ids, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(ids)) if dtype == "<u2" else (20240801, 7, len(ids))
    return header.tobytes() + np.asarray(ids, dtype).tobytes()


def trained_tokenizer(path="tokenizer.json", size=300):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator([Path(__file__).read_text()], trainers.BpeTrainer(vocab_size=size, **options))
    tokenizer.save(str(path))
    return tokenizer


def feed(path, length=4, vocab=1000, seed=0, **data):
    data = {"path": path, "seq_len": length, "shuffle": False} | data
    return Feed(load(config(model={"vocab": vocab}, data=data, train={"seed": seed})))


def stream_of(path, **options):
    [stream] = feed(None, eval_path=path, **options).held_out()
    return stream


def ids_of(path, **options):
    stream = stream_of(path, **options)
    return stream.read(0, len(stream)).tolist()

"""How fast shuffled rows come from a bucket, beside the same files on a disk.

    unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/bucket_data.py'

The bucket is a minimal S3 server on loopback, in a process of its own, that holds each reply back. The token files are
sparse, so they take no room, and the disk reads nothing but zeros. No model runs.
"""

import multiprocessing
import os
import re
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import harness
import numpy as np

from spmdplan.config.load import load
from spmdplan.data.batches import batches
from spmdplan.data.megatron import MAGIC
from spmdplan.training.feed import Feed

ROUNDS, STEPS, ROWS, LENGTH, DELAY_SECONDS = 3, 32, 64, 4096, 0.03
DOCUMENTS = 10**7
FORK = multiprocessing.get_context("fork")
SERVED = FORK.Array("q", 2)  # requests and bytes


class Handler(BaseHTTPRequestHandler):
    """Serves the working folder, whose folders are the buckets. Every listing is empty."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(DELAY_SECONDS)
        path, status, headers, body = Path(self.path[1:]), 404, {}, b""
        if "?" in self.path:
            status, body = 200, b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
        elif path.is_file():
            status, headers = 200, {"ETag": '"1"', "Content-Length": (size := path.stat().st_size)}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                with path.open("rb") as file:
                    body = os.pread(file.fileno(), int(wanted[2]) + 1 - int(wanted[1]), int(wanted[1]))
                status, headers = 206, {"ETag": '"1"', "Content-Range": f"bytes {wanted[1]}-{wanted[2]}/{size}"}
        with SERVED.get_lock():
            SERVED[:] = SERVED[0] + 1, SERVED[1] + len(body)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


def write_files() -> None:
    Path("data").mkdir()
    lengths = np.random.default_rng(0).integers(100, 2000, DOCUMENTS)
    header = np.array([DOCUMENTS, DOCUMENTS + 1], "<u8")
    arrays = header, lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(DOCUMENTS + 1)
    Path("data/pair.idx").write_bytes(MAGIC + (1).to_bytes(8, "little") + b"\x08" + b"".join(map(bytes, arrays)))
    for name, size in (("bare", 10**12), ("pair", 2 * int(lengths.sum()))):
        with open(f"data/{name}.bin", "wb") as file:
            file.truncate(size)


def read(path: str, by_document: bool, seed: int) -> tuple[float, float, float]:
    """Rows a second, requests a row, and the MiB that were read before the first row was asked for."""
    data = {"path": path, "seq_len": LENGTH, "mask_documents": by_document}
    train = {"steps": STEPS, "global_batch": ROWS, "seed": seed}
    SERVED[:] = 0, 0
    row = Feed(load({"model": {"preset": "llama-2-7b"}, "data": data, "train": train})).rows()
    (requests, opening), start = SERVED[:], time.perf_counter()
    count = sum(len(batch["inputs"]) for batch in batches(row, ROWS, range(STEPS), range(ROWS)))
    return count / (time.perf_counter() - start), (SERVED[0] - requests) / count, opening / 2**20


def main() -> None:
    harness.heading("tensorstore", "grain")
    write_files()
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    FORK.Process(target=server.serve_forever, daemon=True).start()
    os.environ |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], f"http://127.0.0.1:{server.server_port}")

    harness.table("file", "rows a second, bucket / disk", "ratio", "requests a row", "MiB read at start-up")
    for name, by_document in (("bare", False), ("pair", True)):
        paths = f"s3://data/{name}.bin", f"data/{name}.bin"
        rounds = np.array([[read(path, by_document, seed) for path in paths] for seed in range(ROUNDS + 1)])[1:]
        _, requests, opening = np.median(rounds[:, 0], 0)
        harness.row(name, *harness.beside(*rounds[..., 0].T, ",.0f"), f"{requests:.1f}", f"{opening:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()

#!/usr/bin/env python3
"""Measures how soon each command refuses small files that hold too much, under `ulimit -v` of 1 GiB.

Needs a release build of lma-lab, and zstd. The traces are written from docs/format.md alone. Prints a Markdown table.
"""

import argparse
import functools
import gzip
import io
import resource
import struct
import subprocess
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from recording import BENCH, print_head, print_row

READERS = ["info it", "dump it", "convert it -o out", "slice it --from 2 -o out", "replay it -a glibc"]
READERS += ["compare it -a glibc", "minimize it -a glibc -o out", "explore faults it -a glibc", "corpus promote it"]
REPLAY, IMPORT = ["replay it -a glibc"], ["import it -o out"]
SWITCH, AFTER, NAMED, MALLOC, FREE_NULL, INHERIT, ATTACH, YIELD, END, FORK = (
    bytes([code]) for code in (0, 1, 2, 8, 15, 17, 21, 25, 30, 32)
)
CHUNK = 2_000_000
MIB = 1 << 20


class Chunk(NamedTuple):
    events: int
    codes: bytes
    sizes: tuple[bytes, bytes] = (b"", b"")
    threads: tuple[bytes, bytes] = (b"", b"")
    details: tuple[bytes, bytes] = (b"", b"")


@functools.lru_cache(maxsize=16)
def zstd(data: bytes) -> bytes:
    if len(data) < 40:
        # One raw block, which spares a process.
        return b"\x28\xb5\x2f\xfd\x20" + bytes([len(data)]) + (len(data) << 3 | 1).to_bytes(3, "little") + data
    return subprocess.run(["zstd", "-9", "--no-check"], input=data, capture_output=True, check=True).stdout


def numbers(values: Iterable[int]) -> tuple[bytes, bytes]:
    first, others = bytearray(), bytearray()
    for value in values:
        column = first
        while value >= 0x80:
            column.append(value & 0x7F | 0x80)
            column, value = others, value >> 7
        column.append(value)
    return bytes(first), bytes(others)


def frame(kind: int, events: int, body: bytes) -> bytes:
    head = struct.pack("<BQII", kind, events, len(body), zlib.crc32(body))
    return head + struct.pack("<I", zlib.crc32(head)) + body


def trace(chunks: Iterable[Chunk]) -> bytes:
    parts, events = [b"\x89LMAT\r\n\x1a\1\0\0\0", frame(1, 0, bytes(3) + struct.pack("<IQq", 1, 0, -1))], 0
    for chunk in chunks:
        columns = [chunk.codes, *chunk.sizes, b"", b"", *chunk.threads, *chunk.details]
        packed = [zstd(column) if column else b"" for column in columns]
        body = b"".join(struct.pack("<II", len(a), len(b)) + b for a, b in zip(columns, packed, strict=True))
        parts.append(frame(2, events, body))
        events += chunk.events
    return b"".join([*parts, frame(3, events, b"\0")])


def objects() -> bytes:
    codes, sizes = NAMED + MALLOC * CHUNK, (b"\x10" * CHUNK, b"")
    return trace(Chunk(CHUNK, codes, sizes, details=numbers([index * CHUNK])) for index in range(50))


def forks(heap: int, end: bytes) -> bytes:
    each = CHUNK // heap
    codes, zeros = (SWITCH + INHERIT * heap + end) * each, (bytes(CHUNK), b"")
    switches = (numbers([2 * first, 0] + [2, 0] * (each - 1)) for first in range(0, 10**5, each))
    return trace(Chunk(CHUNK + each * len(end), codes, zeros, threads, zeros) for threads in switches)


def clocks(threads: int) -> bytes:
    """Each of the last 200 threads waits for each of the first 50,000."""
    everyone = numbers(number for thread in range(threads) for number in (0, thread))
    first, others = numbers(range(50_000))
    waits = (numbers([0, threads - 1 - index]) for index in range(200))
    codes = SWITCH + (AFTER + FREE_NULL) * 50_000
    edges = [Chunk(50_000, codes, threads=(a + first, b + others)) for a, b in waits]
    return trace([Chunk(threads, (SWITCH + ATTACH) * threads, threads=everyone), *edges])


def zipped(text: bytes) -> bytes:
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("log", text)
    return archive.getvalue()


def log(pack: Callable[[bytes], bytes], start: bytes, part: bytes) -> bytes:
    """1 GiB of text."""
    return pack(start) + pack(part * (16 * MIB // len(part))) * 64


def cases() -> Iterable[tuple[str, bytes, list[str]]]:
    yield "10^8 live objects", objects(), READERS
    yield "just over 10^10 events", trace([Chunk(CHUNK, FREE_NULL * CHUNK)] * 5001), READERS
    yield "10^6 threads that wait for each other", clocks(10**6), READERS
    yield "60,000 of them", clocks(60_000), READERS
    yield "10^5 forks at once that inherit 10^4 objects each", forks(10_000, b""), READERS
    yield "10^5 forks in turn that inherit 2·10^5 objects each", forks(200_000, END), READERS
    processes = Chunk(10**6, (SWITCH + ATTACH) * 10**6, threads=(b"\2\0" * 10**6, b""))
    yield "10^6 processes at once", trace([processes]), READERS
    yield "prefixes and no event", trace([Chunk(0, SWITCH * 10**6, threads=(bytes(CHUNK), b""))] * 100), READERS
    yield "a text trace with an endless line", b"LMA-TRACE/1\n" + b"a" * MIB, READERS
    yield "10^5 delays", trace([Chunk(10**5, YIELD * 10**5, details=numbers([10**9] * 10**5))]), REPLAY
    yield "10^6 `fork` events", trace([Chunk(10**6, FORK * 10**6)]), REPLAY
    yield "zstd: an endless line", log(zstd, b"= Start\n", b"a"), IMPORT
    yield "zstd: blank lines", log(zstd, b"= Start\n", b"\n"), IMPORT
    yield "zstd: heaptrack's strings", log(zstd, b"v 10400 3\n", b"s\n"), IMPORT
    yield "zstd: heaptrack's blocks, never freed", log(zstd, b"v 10400 3\na 8 1\n", b"+ 0\n"), IMPORT
    yield "gzip: one Android address, never freed", log(gzip.compress, b"", b"1: malloc 0x10 8\n"), IMPORT
    yield "zip: Firefox frees of an unknown block", zipped(b"1 1 free(0x10)\n" * 16 * MIB), IMPORT


def refuse(lma_lab: Path, words: str, directory: str) -> tuple[float, str]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    command, started = [str(lma_lab), *words.split()], time.perf_counter()
    done = subprocess.run(
        command, cwd=directory, preexec_fn=cap, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False
    )
    if done.returncode != 2:
        raise SystemExit(f"{words} exited with {done.returncode}: {done.stderr.decode()}")
    return time.perf_counter() - started, done.stderr.decode().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--causes", action="store_true", help="show each command's time and message")
    args = parser.parse_args()
    print_head("file", "size", "commands", "slowest refusal")
    with tempfile.TemporaryDirectory() as directory:
        for name, contents, commands in cases():
            Path(directory, "it").write_bytes(contents)
            runs = {words.split()[0]: refuse(args.lma_lab.resolve(), words, directory) for words in commands}
            slowest = max(runs, key=runs.__getitem__)
            size = f"{len(contents) / 1000:,.1f} kB"
            print_row([name, size, str(len(runs)), f"{runs[slowest][0]:.2f} s (`{slowest}`)"])
            for verb, (seconds, cause) in runs.items() if args.causes else []:
                print(f"    {verb}, {seconds:.2f} s: {cause}")


if __name__ == "__main__":
    main()

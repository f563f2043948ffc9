"""Relays a worker's output, line by line, behind its rank."""

import asyncio
import os
from typing import BinaryIO

_LONGEST_LINE = 1 << 20


async def relay(pipe: int, destination: BinaryIO, tag: bytes) -> None:
    """Copies `pipe` until it closes. Only whole lines are written, so that ranks never mix."""
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb")
    )
    rest = b""
    try:
        while chunk := await reader.read(1 << 16):
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            _write(destination, b"".join(tag + line + b"\n" for line in lines))
    finally:
        transport.close()
        if rest:
            _write(destination, tag + rest + b"\n")


def _write(destination: BinaryIO, text: bytes) -> None:
    try:
        destination.write(text)
        destination.flush()
    except BrokenPipeError:  # the reader left, as `head` does; that need not end the job
        os.dup2(os.open(os.devnull, os.O_WRONLY), destination.fileno())

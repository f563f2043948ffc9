"""Weights & Biases without a network, and what it has stored."""

import json
import struct

import wandb
from wandb.proto.wandb_internal_pb2 import Record

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}

_BLOCK, _HEADER, _ENDINGS = 32768, 7, (1, 4)  # of LevelDB's log format


def sent(folder):
    """The description of the one run in `folder`, and its entries."""
    wandb.teardown()
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(_records(path.read_bytes()))
    entries = [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records
        if r.HasField("history")
    ]
    return next(r.run for r in records if r.HasField("run")), entries


def _records(data):
    offset, pending = _HEADER, b""
    while offset + _HEADER <= len(data):
        if -offset % _BLOCK in range(1, _HEADER):
            offset += -offset % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += _HEADER + length
        pending += data[offset - length : offset]
        if kind in _ENDINGS:
            yield Record.FromString(pending)
            pending = b""

"""A copy of a session's filled state, and its file format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..backends.gpu.tensors import to_host
from ..errors import InputError
from ..format.files import write_atomically
from ..format.stages import Array
from .conversation import Conversation, Message

FORMAT = "csaport-state"
FORMAT_VERSION = 2  # version 1 has one stage, and no checksum


class StageKey(NamedTuple):
    layer: int
    shard: int
    identity: str


class _ConversationMetadata(msgspec.Struct):
    reply_start: int | None
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Snapshot:
    """Each batch row's position and filled state, and a `Model`'s conversations. No session mutates its arrays."""

    stages: tuple[StageKey, ...]
    positions: tuple[int, ...]
    rows: tuple[Mapping[str, Array], ...]
    conversations: tuple[Conversation, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._collect_tensors().values())

    def _collect_tensors(self) -> dict[str, Array]:
        tensors = {f"{index}.{name}": array for index, row in enumerate(self.rows) for name, array in row.items()}
        for index, conversation in enumerate(self.conversations):
            tensors[f"{index}.token_ids"] = conversation.token_ids
            if conversation.next_logits is not None:
                tensors[f"{index}.next_logits"] = to_host(conversation.next_logits)
        return tensors

    def save(self, path: Path) -> None:
        tensors = self._collect_tensors()
        tensors["positions"] = np.array(self.positions, np.int64)
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
        metadata |= {field: ",".join(str(getattr(key, field)) for key in self.stages) for field in StageKey._fields}
        if self.conversations:
            entries = [_ConversationMetadata(x.reply_start, x.messages) for x in self.conversations]
            metadata["conversations"] = msgspec.json.encode(entries).decode()
        try:
            with write_atomically(path) as temporary_path:
                save_file(tensors, temporary_path, metadata | {"checksum": _compute_checksum(tensors, metadata)})
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot write {path}: {error}") from None

    @staticmethod
    def load(path: Path) -> Snapshot:
        try:
            tensors, metadata = _read_state_file(path)
            positions = tuple(int(position) for position in tensors.pop("positions"))
            rows: tuple[dict[str, Array], ...] = tuple({} for _ in positions)
            for key, array in tensors.items():
                index, name = key.split(".", 1)
                rows[int(index)][name] = array
            keys = zip(*(metadata[field].split(",") for field in StageKey._fields), strict=True)
            stages = tuple(StageKey(int(layer), int(shard), identity) for layer, shard, identity in keys)
            entries = msgspec.json.decode(metadata.get("conversations", "[]"), type=list[_ConversationMetadata])
            conversations = tuple(
                Conversation(row.pop("token_ids"), row.pop("next_logits", None), entry.reply_start, entry.messages)
                for row, entry in zip(rows, entries, strict=bool(entries))
            )
            return Snapshot(stages, positions, rows, conversations)
        except InputError:
            raise
        except (SafetensorError, OSError, LookupError, ValueError, TypeError) as error:
            raise InputError(f"cannot read a saved state from {path}: {error}") from None


def _read_state_file(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    with safe_open(path, "numpy", backend="pread") as file:  # a copy, unaffected by later writes to the file
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path} is not a state saved by csaport")
        if (version := metadata.get("format_version")) not in ("1", "2"):
            raise InputError(
                f"{path} has format version {version}, and this csaport reads up to {FORMAT_VERSION}: upgrade csaport"
            )
        tensors = file.get_tensors()
    if not all(np.isfinite(array).all() for array in tensors.values()):
        raise InputError(f"{path} is corrupt: it contains values that are not finite")
    checksum = metadata.pop("checksum", None)
    if (checksum or version != "1") and checksum != _compute_checksum(tensors, metadata):
        raise InputError(f"{path} is corrupt: its checksum does not match its contents")
    return tensors, metadata


def _compute_checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    layout = {name: (array.dtype.name, array.shape) for name, array in tensors.items()}
    checksum = xxhash.xxh3_128(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()

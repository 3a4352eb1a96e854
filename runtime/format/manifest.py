"""manifest.json: an ordered list of stages over one table of buffers. docs/graph-contract.md explains each field."""

import shlex
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ..errors import InputError
from .draft import Draft
from .files import write_atomically
from .generation_config import GenerationConfig
from .migration import create_version_2_program, migrate_version_1
from .ngrams import HISTORY_BUFFER, Ngrams, NgramTable
from .options import DEFAULT_MAX_ERROR, MAX_CONTEXT, Options, validate_integer
from .program import Call, check_program
from .report import Report
from .stages import Array, Buffer, Engine, File, ModelFile, Stage
from .wiring import bind_shared_input, bind_state, check_wiring, find_producers

MANIFEST_FILE_NAME = "manifest.json"
FORMAT = "csaport-export"
FORMAT_VERSION = 3  # has a whole model's program and stacked experts. Other exports are written as version 2.


class Source(Struct):
    kind: Literal["folder", "hub", "preset"]
    location: str
    commit: str | None = None


type ChatVersion = Literal["v4", "v4.1"]  # DeepSeek's prompt formats


class Decoder(Struct):
    """A whole model's parts other than attention. Its stages have no state, and take all sequences' tokens packed."""

    vocabulary: int
    bos: int | None
    eos: list[int]
    tokenizer: File | None
    stages: list[Stage]
    generation_config: GenerationConfig = msgspec.field(default_factory=GenerationConfig)
    chat_template: File | None = None
    special_tokens: dict[str, str] = {}
    model: ModelFile | None = None
    program: list[Call] = []
    ngrams: Ngrams | None = None
    draft: Draft | None = None
    chat_version: ChatVersion = "v4"
    has_fixed_capacity: bool = False  # its layers share selections that are too narrow for a longer context

    @property
    def tables(self) -> list[NgramTable]:
        return self.ngrams.tables if self.ngrams else []

    def list_files(self) -> list[File]:
        """Return the files that belong to no stage."""
        token_map = self.ngrams.token_map if self.ngrams else None
        return [file for file in (self.tokenizer, self.chat_template, self.model, token_map, *self.tables) if file]


class Manifest(Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = 2
    csaport_version: str
    source: Source
    config: dict[str, Any]
    options: Options
    session_options: dict[str, str]
    max_error: float = DEFAULT_MAX_ERROR
    verification: Report | None = None
    buffers: dict[str, Buffer] = {}
    layers: Annotated[list[Stage], Meta(min_length=1)]
    decoder: Decoder | None = None
    matmul_engines: dict[str, Engine] = {}

    @staticmethod
    def load(export_directory: Path) -> Manifest:
        fields = read_manifest_fields(export_directory)
        try:
            manifest = msgspec.convert(migrate_version_1(fields) if fields["format_version"] == 1 else fields, Manifest)
            check_wiring(manifest.layers, manifest.buffers)
            if manifest.decoder and manifest.format_version == 2:
                manifest.decoder.program = create_version_2_program(manifest.layers, manifest.decoder.stages)
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # the migration validates nothing
            raise InputError(f"{export_directory / MANIFEST_FILE_NAME} is corrupt: {error}") from None
        return manifest

    def save(self, export_directory: Path) -> None:
        with write_atomically(export_directory / MANIFEST_FILE_NAME) as temporary_path:
            temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    def add_layer(self, stage: Stage, producer_layers: Mapping[str, int] | None = None) -> None:
        """Append `stage`. `producer_layers` maps each of its shared inputs to the earlier layer that has that port."""
        bind_state(stage, self.buffers)
        for port, layer in (producer_layers or {}).items():
            bind_shared_input(self.find_layer(layer, stage.shard), stage, port, self.buffers)
        self.layers.append(stage)

    def get_producer_layers(self, layer: int) -> dict[str, int]:
        """Map each shared input of `layer` to the earlier layer that produces it."""
        consumers = (stage for stage in self.layers if stage.layer == layer and stage.shared_inputs)
        return {
            port: producer.layer
            for stage in consumers
            for port, (producer, _) in find_producers(self.layers, stage).items()
        }

    @property
    def stages(self) -> list[Stage]:
        """The attention layers, and then any others."""
        return [
            *self.layers,
            *(self.decoder.stages if self.decoder else ()),
            *(self.draft.stages if self.draft else ()),
        ]

    @property
    def draft(self) -> Draft | None:
        return self.decoder.draft if self.decoder else None

    def select_stages(self, layers: Container[int]) -> list[Stage]:
        """Return the stages of `layers`. The draft's belong to the last layer."""
        return [stage for stage in self.stages if min(stage.layer, self.layers[-1].layer) in layers]

    def index_stages(self) -> dict[tuple[str, int], Stage]:
        """Return a whole model's stages by kind and layer."""
        return {(stage.kind, stage.layer): stage for stage in self.stages}

    def resolve_max_context(self, max_context: int | None) -> int:
        """Return the capacity for a caller's `max_context`, whose default is the export's."""
        if max_context is None:
            return self.options.max_context
        max_context = validate_integer("max_context", max_context, 1, self.max_exportable_context)
        if self.decoder and self.decoder.has_fixed_capacity and max_context > self.options.max_context:
            raise InputError(
                f"max_context={max_context} exceeds the export's capacity of {self.options.max_context}, for which "
                f"its shared selections are sized: export again with --max-context {max_context}"
            )
        return max_context

    def require_decoder(self, export_directory: Path) -> Decoder:
        """Return the decoder. Raise InputError if the export has none, or an inconsistent one."""
        if self.decoder is None:
            raise InputError(
                f"{export_directory} has only attention layers: to generate, export a DeepSeek-V4 or V4.1 "
                "checkpoint with --whole-model"
            )
        try:
            if (indices := [stage.layer for stage in self.layers]) != list(range(len(indices))):
                raise ValueError(f"expected layers 0 to {len(indices) - 1} in order, got {indices}")
            stages, vocab_size = self.index_stages(), self.decoder.vocabulary
            token_shapes = check_program(self.decoder.program, stages, vocab_size, self.decoder.tables)
            if self.draft:
                self.draft.check_programs(stages, token_shapes, self.buffers, vocab_size)
            if self.decoder.ngrams:
                self.decoder.ngrams.check_sizes(self.decoder.vocabulary, self.buffers.get(HISTORY_BUFFER))
        except ValueError as error:
            raise InputError(f"{export_directory / MANIFEST_FILE_NAME} is corrupt: {error}") from None
        return self.decoder

    def create_empty_state(self, stage: Stage) -> dict[str, Array]:
        """Return one row's filled state [rows, width] at position 0, by the names of the inputs of `stage`."""
        buffers = {pair.input: self.buffers[stage.bindings[pair.input]] for pair in stage.graphs[0].state}
        return {port: np.zeros((buffer.count_filled_rows(0), buffer.shape[-1])) for port, buffer in buffers.items()}

    def list_files(self) -> list[File]:
        decoder_files = self.decoder.list_files() if self.decoder else []
        return [
            *(file for stage in self.stages for file in stage.list_files()),
            *decoder_files,
            *self.matmul_engines.values(),
        ]

    @property
    def max_exportable_context(self) -> int:
        """The largest --max-context that the model's config allows."""
        text_config = self.config.get("text_config") or self.config
        return min(int(text_config.get("max_position_embeddings") or MAX_CONTEXT), MAX_CONTEXT)

    def raise_if_verification_failed(self, export_directory: Path, provider: str = "cpu") -> None:
        command = ["csaport", "verify", str(export_directory)]
        engines = (graph.engine for stage in self.stages for graph in stage.graphs if graph.engine)
        if self.verification and not self.verification["passed"]:
            failed_path = str(export_directory)
        elif provider == "tensorrt" and (paths := [engine.path for engine in engines if engine.verified is False]):
            failed_path, command = paths[0], [*command, "--provider", "tensorrt"]
        else:
            return
        raise InputError(f"{failed_path} failed its last verification. To repeat it, run: {shlex.join(command)}")

    @property
    def layer_indices(self) -> list[int]:
        return sorted({stage.layer for stage in self.layers})

    def find_layer(self, layer: int | None, shard: int | None) -> Stage:
        indices = self.layer_indices
        if layer is None and len(indices) > 1:
            raise InputError(f"the export has layers {indices}: choose one with layer=, or run them all in a Stack")
        if layer is not None and layer not in indices:
            raise InputError(f"the export has no layer {layer!r}, only {indices}")
        last_shard = self.options.shards - 1
        if shard is None and last_shard:
            raise InputError(f"the export is sharded: choose one of 0 to {last_shard} with shard=")
        for stage in self.layers:
            if layer in (None, stage.layer) and shard in (None, stage.shard):
                return stage
        raise InputError(f"the export has no shard {shard!r}: the last is {last_shard}")


def read_manifest_fields(export_directory: Path) -> dict[str, Any]:
    """Return the manifest's JSON without migrating it. Raise InputError for an unsupported format or version."""
    path = export_directory / MANIFEST_FILE_NAME
    if not path.is_file():
        raise InputError(f"{export_directory} is not a csaport export: it has no {MANIFEST_FILE_NAME}")
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {error}") from None
    if fields.get("format") != FORMAT:
        raise InputError(
            f"{export_directory} is not a csaport export: its {MANIFEST_FILE_NAME} belongs to something else"
        )
    if fields.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {fields.get('format_version')}, and this csaport reads up to "
            f"{FORMAT_VERSION}: upgrade csaport"
        )
    return fields

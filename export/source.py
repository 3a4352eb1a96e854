"""One interface to the model to export: a checkpoint directory, a Hub id or a preset."""

import fnmatch
import logging
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from ..graphs.decoder.model import StageFactory
from ..runtime.errors import InputError
from ..runtime.format import manifest
from ..runtime.format.files import StrPath, resolve_real_path
from ..runtime.format.ngrams import SCALE_BLOCK_SIZE
from ..runtime.format.options import Options
from .checkpoints import tokenizer
from .checkpoints.checkpoint import INDEX_PATTERN, Checkpoint, raise_if_adapter
from .checkpoints.config_fields import ConfigFields, read_json
from .checkpoints.stored_tensor import StoredTensor, StoredTensorLoader
from .families import PRESETS, get_family
from .families.checkpoint_tensor import CheckpointTensor
from .families.decoder_family import DecoderFamily, DecoderStageSpec, DraftSpec, TableSpec
from .tracing.tensors import is_finite

log = logging.getLogger("csaport")

_PRESET_TABLE_BLOCK_ROWS = 16
QMOE_REQUIREMENT = (
    "--qmoe needs FP4 experts with a power-of-two scale for each 32 columns (MXFP4, or NVFP4 cast from it)"
)


def open_source(source: StrPath, revision: str | None = None) -> CheckpointSource:
    source_text = os.fspath(source)
    path = resolve_real_path(source_text)
    if (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source_text)
        and not Path(source_text).parent.exists()
    ):
        return HubSource(source_text, revision)
    if revision is not None:
        raise InputError(f"revision={revision!r} applies only to a Hub id, got source {source_text}")
    if source_text.startswith("preset:"):
        return PresetSource(source_text)
    if not path.is_dir():
        description = "is a file: specify the checkpoint directory" if path.exists() else "does not exist"
        description = "is a broken symbolic link or a link loop" if path.is_symlink() else description
        raise InputError(f"{source_text} {description}. Expected a directory, a Hub id (owner/name) or preset:NAME")
    location = os.fsencode(path).decode(errors="replace")  # the manifest is UTF-8, and a path need not be
    return DirectorySource(manifest.Source("folder", location), path)


def reopen_source(identity: manifest.Source) -> CheckpointSource:
    if identity.kind == "hub":
        return HubSource(identity.location, identity.commit)
    if identity.kind == "folder" and not Path(identity.location).is_dir():
        raise InputError(f"the checkpoint is no longer at {identity.location}: specify its path with --source")
    return open_source(identity.location)


class Weights:
    """One layer's tensors, read individually and never cached. `load_stored` returns a tensor in its checkpoint format.
    `load_upcast` does the same, but may return 16-bit floats as float32."""

    def __init__(
        self,
        names: Sequence[str],
        load_stored: StoredTensorLoader,
        get_label: Callable[[str], str],
        load_upcast: StoredTensorLoader | None = None,
    ) -> None:
        self._names = names
        self.stored = load_stored
        self._get_label = get_label
        self._load_upcast = load_upcast or load_stored
        self._digests: dict[str, bytes] = {}

    def read(self, name: str) -> Tensor:
        """Return tensor `name` in float32."""
        tensor = self._load_upcast(name).to_float32().contiguous()
        if not is_finite(tensor):
            raise InputError(f"{self._get_label(name)} contains values that are not finite")
        self._digests[name] = xxhash.xxh3_128_digest(tensor.numpy().data)
        return tensor

    def read_fp4(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the packed FP4 values of tensor `name` and its MXFP4 scales, one for each 32 columns."""
        tensor = self.stored(name)
        if (scales := tensor.get_mxfp4_scales()) is None:
            raise InputError(f"{QMOE_REQUIREMENT}, and {self._get_label(name)} is not: export without --qmoe")
        return tensor.raw_values, scales

    def compute_digest(self) -> str:
        """Return a hash of the values that is independent of their checkpoint keys, dtypes and sharding."""
        for name in set(self._names) - set(self._digests):
            self.read(name)
        return xxhash.xxh3_128_hexdigest(b"".join(self._digests[name] for name in sorted(self._names)))


class CheckpointSource:
    download_directory: Path | None = None
    decoder: DecoderFamily | None = None
    """Set by `enable_whole_model`. Each layer then includes its non-attention stages."""
    draft: DraftSpec | None = None
    """Set by `enable_draft`. The last layer then includes the draft's stages."""

    def __init__(self, identity: manifest.Source, config: dict[str, Any]) -> None:
        self.identity, self.config, self.fields = identity, config, ConfigFields(config)
        with self.wrap_config_errors():
            self.family = get_family(self.fields.get("model_type"))
            self.layers = self.family.read_layer_configs(self.fields)

    @contextmanager
    def wrap_config_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"config.json of {self.identity.location}: {error}") from None

    def enable_whole_model(self) -> DecoderFamily:
        with self.wrap_config_errors():
            self.decoder = self.family.create_decoder_family(self.fields)
        if self.decoder is None:
            raise InputError(
                f"--whole-model does not apply to {self.config['model_type']}: csaport implements only its attention"
            )
        return self.decoder

    def enable_draft(self, options: Options) -> None:
        """Set `draft` if the checkpoint has draft layers. Raise InputError if they cannot be read."""
        assert self.decoder
        with self.wrap_config_errors():
            draft = self.decoder.create_draft_spec(self._list_keys, options.rounding != "none")
        self._validate_stages(draft.stage_specs if draft else [])
        self.draft = draft

    def _list_keys(self) -> Collection[str] | None:
        return None

    def _validate_stages(self, specs: Sequence[DecoderStageSpec]) -> None:
        """Raise InputError for a tensor that is missing or, where that needs no download, invalid."""

    def get_producer_layers(self, layer: int) -> dict[str, int]:
        """Map each shared input of `layer` to the earlier layer that produces it."""
        return self.family.get_producer_layers(self.layers, layer)

    def create_decoder_module(self, create_stage: StageFactory) -> nn.Module:
        assert self.decoder
        return self.decoder.create_module(create_stage, list(map(self.get_producer_layers, range(len(self.layers)))))

    def get_stage_specs(self, layers: Sequence[int]) -> list[DecoderStageSpec]:
        specs = [spec for spec in self.decoder.stage_specs if spec.layer in layers] if self.decoder else []
        return [*specs, *self.draft.stage_specs] if self.draft and len(self.layers) - 1 in layers else specs

    def get_stage_weights(self, spec: DecoderStageSpec, expert_index: int = 0) -> Weights:
        raise NotImplementedError

    def read_table_rows(self, table: TableSpec, rows: slice) -> StoredTensor:
        raise NotImplementedError

    def complete_spec(self, spec: DecoderStageSpec) -> DecoderStageSpec:
        assert self.decoder
        return self.decoder.complete_spec(
            spec, (self.get_stage_weights(spec, expert_index).stored for expert_index in range(spec.expert_count))
        )

    def expects_fp4(self, spec: DecoderStageSpec) -> bool:
        """Return whether the weights of `spec` are FP4, as far as can be determined before downloading."""
        return spec.kind == "experts" and bool(self.decoder and self.decoder.declares_fp4)

    def read_auxiliary_file(self, name: str, is_required: bool = False) -> bytes | None:
        """Return the contents of file `name` in the config's directory, or None if it does not exist. If its existence
        is unknown, raise InputError if `is_required`, and otherwise log a warning."""
        return None

    def get_download_size(self, layers: Sequence[int]) -> int:
        return 0

    def validate_layers(self, layers: Sequence[int]) -> None:
        """Run the checks on `layers` that need neither reading nor downloading their tensor data."""

    def fetch_layers(self, layers: Sequence[int]) -> None:
        """Make `layers` readable. Call `validate_layers` first."""

    def get_layer_weights(self, layer: int) -> Weights:
        raise NotImplementedError


class PresetSource(CheckpointSource):
    def __init__(self, source_text: str) -> None:
        name = source_text.removeprefix("preset:")
        if name not in PRESETS:
            raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
        super().__init__(manifest.Source("preset", source_text), dict(PRESETS[name]))

    def get_layer_weights(self, layer: int) -> Weights:
        def load_stored(name: str) -> StoredTensor:
            rng = np.random.default_rng([layer, zlib.crc32(name.encode())])
            return StoredTensor(torch.from_numpy(self.family.generate_tensor(self.layers[layer], name, rng)))

        return Weights(list(self.family.get_tensor_shapes(self.layers[layer])), load_stored, str)

    def get_stage_weights(self, spec: DecoderStageSpec, expert_index: int = 0) -> Weights:
        def load_stored(name: str) -> StoredTensor:
            assert self.decoder
            layer = (
                len(self.layers) - 1 if (spec.kind, name) == ("head", "head.weight") else spec.layer
            )  # a draft's too
            rng = np.random.default_rng([layer, expert_index, zlib.crc32(f"{spec.kind}.{name}".encode())])
            return self.decoder.generate_tensor(spec, name, rng)

        return Weights(list(spec.config.get_tensor_shapes()), load_stored, str)

    def read_table_rows(self, table: TableSpec, rows: slice) -> StoredTensor:
        """Return FP8 rows. Each block of rows has its own seed, so any range can be generated alone."""
        blocks = range(rows.start // _PRESET_TABLE_BLOCK_ROWS, -(-rows.stop // _PRESET_TABLE_BLOCK_ROWS))
        shape, start = (_PRESET_TABLE_BLOCK_ROWS, table.width), rows.start % _PRESET_TABLE_BLOCK_ROWS
        values = np.concatenate(
            [np.random.default_rng([table.layer, x]).standard_normal(shape, np.float32) for x in blocks]
        )
        fp8_values = torch.from_numpy(values[start : start + rows.stop - rows.start] * 4).to(torch.float8_e4m3fn)
        scales = torch.full((len(fp8_values), -(-table.width // SCALE_BLOCK_SIZE)), 0.25)
        return StoredTensor(fp8_values, scales, (1, SCALE_BLOCK_SIZE))

    def read_auxiliary_file(self, name: str, is_required: bool = False) -> bytes | None:
        return tokenizer.build_byte_tokenizer() if name == tokenizer.FILE_NAME else None


class DirectorySource(CheckpointSource):
    def __init__(self, identity: manifest.Source, directory: Path) -> None:
        if not (directory / "config.json").exists():
            raise_if_adapter(directory, [path.name for path in directory.iterdir()])
        super().__init__(identity, read_json(directory / "config.json"))
        self._directory, self._has_no_weights = directory, not self.family.get_tensor_shapes(self.layers[0])

    def _list_files(self) -> list[str]:
        return [path.name for path in self._directory.iterdir()]

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint(self._directory, self._list_files())
        if (configured_file := self.fields.get("transformers_weights", checkpoint.entry_file)) != checkpoint.entry_file:
            raise InputError(
                f"transformers_weights in config.json is {configured_file!r}, but the directory's weights are "
                f"{checkpoint.entry_file}: remove the field, or the other weights"
            )
        return checkpoint

    def _locate_layer_tensors(self, layer: int) -> dict[str, CheckpointTensor]:
        if self._has_no_weights:
            return {}
        return self.family.locate_tensors(self._checkpoint.weight_map, self.fields, self.layers[layer], layer)

    def _locate_stage_tensors(self, spec: DecoderStageSpec, expert_index: int) -> dict[str, CheckpointTensor]:
        assert self.decoder
        return self.decoder.locate_tensors(self._checkpoint.weight_map, spec, expert_index)

    def _iter_stage_tensors(self, specs: Iterable[DecoderStageSpec]) -> Iterator[CheckpointTensor]:
        for spec in specs:
            for expert_index in range(spec.expert_count):
                yield from self._locate_stage_tensors(spec, expert_index).values()

    def _list_keys(self) -> Collection[str]:
        return self._checkpoint.weight_map

    def _validate_stages(self, specs: Sequence[DecoderStageSpec]) -> None:
        for tensor in self._iter_stage_tensors(specs):
            if not self.download_directory:
                tensor.validate_checkpoint(self._checkpoint)

    def _iter_tensors(self, layers: Sequence[int]) -> Iterator[CheckpointTensor]:
        for layer in layers:
            yield from self._locate_layer_tensors(layer).values()
        yield from self._iter_stage_tensors(self.get_stage_specs(layers))
        if self.decoder and self.decoder.ngram_spec:
            for table in (table for table in self.decoder.ngram_spec.tables if table.layer in layers):
                yield self.decoder.locate_table(self._checkpoint.weight_map, table)

    def _get_used_keys(self, layers: Sequence[int]) -> set[str]:
        return {key for tensor in self._iter_tensors(layers) for key in tensor.keys}

    def validate_layers(self, layers: Sequence[int]) -> None:
        """Raise InputError unless every tensor under the prefixes of `layers` is used and is in only one file."""
        if self._has_no_weights:
            return
        checkpoint, used_keys = self._checkpoint, self._get_used_keys(layers)
        for key in sorted(checkpoint.weight_map.keys() - used_keys):
            layer = self.family.get_layer_index(key)
            must_be_used = self.decoder and len(layers) == len(self.layers) and not self.decoder.is_unused_tensor(key)
            if layer in layers or must_be_used:
                for tensor in self._iter_tensors(layers):  # an unsupported format may explain the extra tensor
                    if tensor.keys[0].rpartition(".")[0] == key.rpartition(".")[0]:
                        tensor.validate_checkpoint(checkpoint)
                raise InputError(
                    f"the checkpoint has {key}, and {f'layer {layer}' if layer in layers else 'the model'} as "
                    "config.json describes it has no such tensor. Merge it into the weights, or remove it if the "
                    "model does not use it"
                )
        for tensor in self._iter_tensors(layers):
            tensor.validate_checkpoint(checkpoint)
        for key, file in checkpoint.iter_unindexed_tensors():
            if key in used_keys or self.family.get_layer_index(key) in layers:
                raise InputError(
                    f"{self._directory} has weights in addition to {checkpoint.entry_file}, and loaders differ in "
                    f"which they use: {file} contains {key}. Remove the stale weights"
                )

    def get_layer_weights(self, layer: int) -> Weights:
        return self._create_weights(self._locate_layer_tensors(layer))

    def get_stage_weights(self, spec: DecoderStageSpec, expert_index: int = 0) -> Weights:
        return self._create_weights(self._locate_stage_tensors(spec, expert_index))

    def read_table_rows(self, table: TableSpec, rows: slice) -> StoredTensor:
        assert self.decoder
        tensor = self.decoder.locate_table(self._checkpoint.weight_map, table)
        return tensor.load(partial(self._checkpoint.load, index=rows))

    def expects_fp4(self, spec: DecoderStageSpec) -> bool:
        if self.download_directory or "w2.weight" not in spec.config.get_tensor_shapes():
            return super().expects_fp4(spec)
        return self.get_stage_weights(spec).stored("w2.weight").get_fp4_scales() is not None

    def read_auxiliary_file(self, name: str, is_required: bool = False) -> bytes | None:
        path = self._directory / name
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a broken symbolic link: restore its target, or remove it")
        return path.read_bytes() if path.is_file() else None

    def _create_weights(self, tensors: dict[str, CheckpointTensor]) -> Weights:
        return Weights(
            list(tensors),
            lambda name: tensors[name].load(self._checkpoint.load),
            lambda name: " or ".join(tensors[name].keys),
            lambda name: tensors[name].load(partial(self._checkpoint.load, upcast=True)),
        )


class HubSource(DirectorySource):
    def __init__(self, repository: str, revision: str | None) -> None:
        from .checkpoints.hub import HubSnapshot  # slow to import

        self._hub = HubSnapshot(repository, revision)
        self.download_directory = self._hub.directory
        if "config.json" not in self._hub.file_sizes:
            raise_if_adapter(repository, self._hub.file_sizes)
        super().__init__(manifest.Source("hub", repository, self._hub.commit), self._hub.directory)

    def _list_files(self) -> list[str]:
        names = [name for name in self._hub.file_sizes if "/" not in name]
        self._hub.fetch_files(fnmatch.filter(names, INDEX_PATTERN))
        return names

    def _list_keys(self) -> Collection[str]:
        if self._checkpoint.index is None:
            self._hub.fetch_files([self._checkpoint.entry_file])
        return super()._list_keys()

    def read_auxiliary_file(self, name: str, is_required: bool = False) -> bytes | None:
        if not self._hub.is_existence_known(name):
            message = f"{name} is not in the offline Hub cache of {self.identity.location}, which may be incomplete"
            if is_required:
                raise InputError(f"{message}: export once with network access, or export a local directory")
            log.warning("%s. The export will not use that file", message)
        self._hub.fetch_files({name} & self._hub.file_sizes.keys())
        return super().read_auxiliary_file(name)

    def _get_weight_files(self, layers: Sequence[int]) -> list[str]:
        if self._has_no_weights:
            return []
        if self._checkpoint.index is None:
            return [self._checkpoint.entry_file]
        return sorted({self._checkpoint.index[key] for key in self._get_used_keys(layers)})

    def get_download_size(self, layers: Sequence[int]) -> int:
        return self._hub.get_download_size(self._get_weight_files(layers))

    def validate_layers(self, layers: Sequence[int]) -> None:
        if not self._has_no_weights and (extra_files := self._checkpoint.extra_files):
            raise InputError(
                f"{self.identity.location} has {extra_files[0]} in addition to {self._checkpoint.entry_file}, "
                "and it may contain different weights: download only the intended files, and export that directory"
            )

    def fetch_layers(self, layers: Sequence[int]) -> None:
        self._hub.fetch_files(self._get_weight_files(layers))
        super().validate_layers(layers)

"""The decoder's stages other than attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.format.options import MAX_CONTEXT
from ..block import Block, Cost, KernelDescription, Port, Settings, StoredFormat, TensorLoader, WeightModule
from ..parts.integer import IntegerLinear
from ..parts.layers import ConstantTensor, Projection, estimate_projection_cost
from ..parts.projections import apply_projection, create_exact_projection
from ..parts.signed_int8 import ResidualRowCapacity, SignedInt8Linear
from ..parts.stored_formats import Bf16Linear, Fp4Linear
from ..parts.symbolic import fusable
from .config import EmbeddingConfig, ExpertConfig, HeadConfig, HyperConnectionConfig, InputConfig
from .hyper_connections import HyperConnection
from .router import Router

Outputs = dict[str, Tensor]


class StatelessBlock(Block):
    supported_options = frozenset({"max_context", "chunk_size", "weights"})
    max_step_size = MAX_CONTEXT
    """An upper bound on the stage's `chunk_size`."""

    def __init__(self, config: Any, settings: Settings) -> None:
        super().__init__(settings)
        self.config = config

    def _create_port(self, name: str, token_count: int, *shape: int, dtype: torch.dtype | None = None) -> Port:
        return Port(name, (self.settings.batch_size, token_count, *shape), dtype or self.settings.dtype)

    def _create_residual_ports(self, streams: HyperConnectionConfig, token_count: int) -> list[Port]:
        return [
            self._create_port("y", token_count, streams.hidden_size),
            self._create_port("streams", token_count, streams.count, streams.hidden_size, dtype=torch.float32),
            self._create_port("mixing", token_count, *streams.mixing_shape, dtype=torch.float32),
        ]

    def _create_projection(
        self,
        in_features: int,
        out_features: int,
        settings: Settings,
        names: tuple[str, ...],
        fp4: ResidualRowCapacity | None = None,
    ) -> Projection:
        """ONNX Runtime prepacks only constant weights, and is then nearly twice as fast on one token."""
        if settings.uses_integer_matmul and not (fp4 or self.weights_are_inputs):
            return IntegerLinear(in_features, out_features, settings)
        if fp4 or settings.weights == "int8":
            return SignedInt8Linear(in_features, out_features, settings, fp4)
        return create_exact_projection(in_features, out_features, settings, *names)

    def _create_logit_projection(self, in_features: int, vocab_size: int) -> Projection:
        """A matmul's result has its operands' dtype, and rounding a logit to bf16 moves its probability by up to 6%."""
        settings = self.settings
        if settings.dtype != torch.float32:
            settings = replace(settings, dtype=torch.float32, tune="gpu")  # with tune="gpu", int8 runs on a GPU
        if settings.get_stored_format("head") == StoredFormat("bf16"):
            return Bf16Linear(in_features, vocab_size, settings)
        return self._create_projection(in_features, vocab_size, settings, ())

    def _has_kernel(self, projection: Projection) -> bool:
        """The CPU's kernels read only `IntegerLinear`, and the GPU's read no residual rows."""
        if self.settings.tune == "gpu":
            return not (isinstance(projection, SignedInt8Linear) and projection.residual_capacity)
        return isinstance(projection, IntegerLinear)

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        """Return the projections' cost, plus several reads and writes of each token's activations."""
        cost = estimate_projection_cost(self.modules(), self.settings.batch_size * token_count)
        input_bytes = sum(
            torch.Size(port.shape).numel() * port.dtype.itemsize for port in self.get_input_ports(token_count)
        )
        return cost._replace(bytes=cost.bytes + 8 * input_bytes)


class Embedding(StatelessBlock):
    """Initialises every stream to the embedding. The mixing matrix is the identity, with zero weight for `y`.

    Delayed input weights select the first stream.
    """

    kind = "embedding"
    config: EmbeddingConfig

    def __init__(self, config: EmbeddingConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.embed = ConstantTensor(config.vocabulary, config.streams.hidden_size, dtype=settings.dtype)

    def forward(self, token_ids: Tensor, context: int | None = None) -> Outputs:
        y, stream_count, device = F.embedding(token_ids, self.embed.weight), self.config.streams.count, token_ids.device
        identity = torch.eye(stream_count + 1, stream_count, device=device)
        identity = torch.cat([identity, identity[:1]]) if self.config.streams.is_delayed else identity
        return {
            "output": y,
            "next_streams": y.float()[:, :, None].expand(*token_ids.shape, stream_count, y.shape[-1]),
            # A constant output would be copied from the host, which a CUDA graph cannot capture.
            "next_mixing": torch.where(token_ids[..., None, None] >= 0, identity, 0.0),
        }

    def get_input_ports(self, token_count: int) -> list[Port]:
        return [self._create_port("token_ids", token_count, dtype=torch.int64)]

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        streams = self.config.streams
        return Cost(0, 4 * self.settings.batch_size * token_count * (streams.count + 2) * streams.hidden_size)

    def describe_kernel(self) -> KernelDescription | None:
        return ("embedding", {}) if self.settings.tune == "gpu" else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.embed, load_tensor("embed.weight")


class SublayerInput(StatelessBlock):
    """Computes the input of attention or, if `config.routing` is set, the input and routing of the experts."""

    config: InputConfig

    def __init__(self, config: InputConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.kind = "expert_input" if config.routing else "attention_input"
        self.reader = HyperConnection(config.streams, computes_mixing_matrix=True)
        self.router = Router(config.routing, config.streams.hidden_size) if config.routing else None

    def forward(
        self, y: Tensor, streams: Tensor, mixing: Tensor, token_ids: Tensor | None = None, context: int | None = None
    ) -> Outputs:
        x, streams, mixing = self.reader(streams, mixing, y)
        outputs = {"output": x.to(self.settings.dtype), "next_streams": streams, "next_mixing": mixing}
        if self.router:
            outputs["selected"], outputs["shares"] = self.router(x, token_ids)
        return outputs

    def get_input_ports(self, token_count: int) -> list[Port]:
        uses_hash_routing = self.config.routing and self.config.routing.vocabulary
        token_id_ports = [self._create_port("token_ids", token_count, dtype=torch.int64)] if uses_hash_routing else []
        return [*self._create_residual_ports(self.config.streams, token_count), *token_id_ports]

    def describe_kernel(self) -> KernelDescription | None:
        """Between stages that ONNX Runtime runs, a CPU kernel would only make its threads compete with those."""
        routing = {"scaling": self.config.routing.scaling} if self.config.routing else {}
        if self.config.routing and not self.config.routing.normalizes_weights:
            routing["is_unnormalized"] = True
        attributes = self.reader.get_kernel_attributes() | routing
        has_cpu_kernel = self.settings.uses_integer_matmul and not self.config.streams.is_delayed
        has_kernel = has_cpu_kernel or self.settings.tune == "gpu"
        return ("sublayer_input", attributes) if has_kernel else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield from self.reader.iter_checkpoint_tensors(load_tensor)
        if self.router:
            yield from self.router.iter_checkpoint_tensors(load_tensor)


@fusable
def compute_swiglu(products: Tensor, limit: float) -> Tensor:
    """`products` has the gate projection and then the up projection. A `limit` of 0 disables clamping."""
    gate, up = products.float().chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * gate.sigmoid() * up).to(products.dtype)


class SharedExpert(StatelessBlock):
    kind = "shared_expert"
    debug_output_names = frozenset({"w13_input", "w2_input"})
    config: ExpertConfig

    def __init__(self, config: ExpertConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.w13, self.w2 = self._create_projections()

    def _create_projections(self) -> tuple[Projection, Projection]:
        config, (w13_capacity, w2_capacity) = self.config, self.config.fp4 or (None, None)
        return (
            self._create_projection(config.hidden_size, 2 * config.width, self.settings, ("w1", "w3"), w13_capacity),
            self._create_projection(config.width, config.hidden_size, self.settings, ("w2",), w2_capacity),
        )

    def forward(self, hidden_states: Tensor, context: int | None = None) -> Outputs:
        outputs = Outputs()
        activations = compute_swiglu(apply_projection(self, "w13", hidden_states, outputs), self.config.limit)
        return {"output": apply_projection(self, "w2", activations, outputs), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        return [self._create_port("hidden_states", token_count, self.config.hidden_size)]

    def describe_kernel(self) -> KernelDescription | None:
        return ("shared_expert", {"limit": self.config.limit}) if self._has_kernel(self.w2) else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.w13, torch.cat([load_tensor("w1.weight"), load_tensor("w3.weight")])
        yield self.w2, load_tensor("w2.weight")


class RoutedExpert(SharedExpert):
    """One expert, applied to the tokens routed to it. Weights are graph inputs, so all experts share the graphs."""

    kind = "experts"
    weights_are_inputs = True

    def _create_projections(self) -> tuple[Projection, Projection]:
        config, stored_format = self.config, self.settings.get_stored_format("w1", "w3", "w2")
        if not stored_format or stored_format.dtype != "fp4":
            return super()._create_projections()
        return (
            Fp4Linear(config.hidden_size, 2 * config.width, self.settings, interleaves_halves=True),
            Fp4Linear(config.width, config.hidden_size, self.settings, interleaves_halves=False),
        )

    def describe_kernel(self) -> KernelDescription | None:
        config, is_fp4 = self.config, isinstance(self.w2, Fp4Linear)
        attributes = {"limit": config.limit, "hidden_size": config.hidden_size, "width": config.width, "is_fp4": is_fp4}
        return ("experts", attributes) if self.settings.tune == "gpu" and self._has_kernel(self.w2) else None

    def get_step_sizes(self) -> tuple[int, ...]:
        """Return closely spaced sizes: an expert receives any token count, and padding costs as much as tokens."""
        return (2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128) if self.settings.tune == "cpu" else (16,)


class Head(StatelessBlock):
    kind = "head"
    debug_output_names = frozenset({"head_input"})
    config: HeadConfig

    def __init__(self, config: HeadConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.reader = HyperConnection(config.streams, computes_mixing_matrix=False)
        self.head = self._create_logit_projection(config.streams.hidden_size, config.vocabulary)

    def forward(self, y: Tensor, streams: Tensor, mixing: Tensor, context: int | None = None) -> Outputs:
        x, outputs = self.reader(streams, mixing, y)[0], Outputs()
        return {"output": apply_projection(self, "head", x, outputs), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        return self._create_residual_ports(self.config.streams, token_count)

    def describe_kernel(self) -> KernelDescription | None:
        has_kernel = self._has_kernel(self.head) and (self.settings.tune == "gpu" or not self.config.streams.is_delayed)
        return ("head", self.reader.get_kernel_attributes()) if has_kernel else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield from self.reader.iter_checkpoint_tensors(load_tensor)
        yield self.head, load_tensor("head.weight")

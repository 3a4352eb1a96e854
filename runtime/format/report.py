"""The verification report, which the manifest stores. docs/verification.md explains each field."""

from typing import NotRequired, TypedDict

# The keys of the checks that run all stages together, and their display names.
COMPOSED_REPORTS = {"model": "the whole model", "kernels": "the model on kernels", "model_onnx": "model.onnx"}


class Failure(TypedDict):
    stage: str
    problem: str
    cure: str | None
    position: NotRequired[int]
    row: NotRequired[int]
    scenario: NotRequired[str]
    graph: NotRequired[str]


class LayerReport(TypedDict):
    """A metric is None if it was not measured, or is not finite."""

    layer: int
    shard: int
    kind: str
    passed: bool
    graphs: int
    tokens: int
    last_position: int
    max_error: float | None
    median_error: float | None
    max_loss: float | None
    median_loss: float | None
    own_max_error: float | None
    own_median_error: float | None
    selections_scored: int
    selection_kept: float | None
    selection_shortfall: float | None
    failure: Failure | None


class TextReport(TypedDict):
    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float
    max_kl_divergence: float
    top_1_agreement: float
    kl_divergence_limit: float
    passed: bool


class Report(TypedDict):
    passed: bool
    provider: str
    method: str
    shards: int
    tolerance: dict[str, float | None]
    layers: list[LayerReport]
    model: NotRequired[LayerReport]
    kernels: NotRequired[LayerReport]
    model_onnx: NotRequired[LayerReport]
    text: NotRequired[TextReport]

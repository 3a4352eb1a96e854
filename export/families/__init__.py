"""The registry of model families. A new block needs a module in graphs/, a family, a reference, and an entry here."""

from ...runtime.errors import InputError
from .base import Family
from .core import CoreFamily
from .latent import LatentFamily
from .v4.family import V4Family
from .v41.family import V41Family

FAMILIES: tuple[Family, ...] = (V4Family(), V41Family(), CoreFamily(), LatentFamily())
PRESETS = {name: config for family in FAMILIES for name, config in family.presets.items()}


def get_family(model_type: object) -> Family:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    supported_types = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise InputError(f"model_type {model_type!r} is unknown, expected one of {supported_types}")

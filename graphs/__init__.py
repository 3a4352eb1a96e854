"""The attention blocks as PyTorch modules with static shapes and explicit state.

Axis letters throughout: B batch size, T tokens per step, H heads, D channels per head, S keys in a softmax, N
compressed entries, K selected entries, W window size, G compression groups that a step can complete.
"""

from .block import Block, Settings
from .core import CoreAttention, CoreConfig, csa_attention, hca_attention
from .latent import LatentAttention, LatentConfig
from .parts.rope import Yarn
from .v4.config import V4Config
from .v4.layer import V4Attention
from .v41.config import V41Config
from .v41.layer import V41Attention

__all__ = [
    "Block",
    "CoreAttention",
    "CoreConfig",
    "LatentAttention",
    "LatentConfig",
    "Settings",
    "V4Attention",
    "V4Config",
    "V41Attention",
    "V41Config",
    "Yarn",
    "csa_attention",
    "hca_attention",
]

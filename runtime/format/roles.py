"""The roles of a graph's inputs and outputs."""

from typing import Literal

Role = Literal[
    "token",  # [batch, tokens, ...] of any dtype, exchanged with the caller or with another stage
    "whole",  # a tensor with no token axis
    "control",  # `positions` or `lengths`
    "cache",  # state that this stage appends to, in place
    "carried",  # recurrent state, which each step replaces
    "borrowed",  # an earlier stage's cache, which this one only reads
    "weight",  # an expert's weight
    "check",  # a debug output, which only verification reads
]

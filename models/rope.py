"""Rotary embeddings (Su et al., 2021), and three ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import jax
import numpy as np

from spmdplan import InputError, nn
from spmdplan.config.values import one_of

RopeType = Annotated[str, one_of("llama3", "linear", "yarn")]


@dataclass(frozen=True, kw_only=True)
class RotarySizes(nn.Sizes):
    rope_theta: float = 10000.0
    rope_factor: float = 1.0  # above 1, waves are slowed in the way that `rope_type` names
    rope_type: RopeType = "llama3"
    rope_original_length: int = 8192
    rope_low_frequency_factor: float = 1.0  # this and the next are Llama 3's
    rope_high_frequency_factor: float = 4.0
    rope_beta_fast: float = 32.0  # this and the rest are YaRN's
    rope_beta_slow: float = 1.0
    rope_attention_factor: float | None = None
    rope_mscale: float | None = None
    rope_mscale_all_dim: float | None = None

    def checked(self, seq_len: int) -> Self:
        sizes = super().checked(seq_len)
        key, size = self.rotary_dimension
        if size % 2:
            raise InputError(f"model.{key} = {size} is odd, and rotary embeddings turn pairs; use {size + 1}")
        for key in ("rope_theta", "rope_factor"):
            if getattr(self, key) < 1:
                raise InputError(f"model.{key} = {getattr(self, key)} is too small; use at least 1")
        if self.rope_high_frequency_factor <= self.rope_low_frequency_factor:
            raise InputError("model.rope_high_frequency_factor must be above model.rope_low_frequency_factor")
        if not self.rope_beta_fast >= self.rope_beta_slow > 0:
            raise InputError("model.rope_beta_slow must be above 0, and at most model.rope_beta_fast")
        if self.rope_type == "yarn" and self.rope_theta == 1:
            raise InputError("model.rope_theta = 1 gives YaRN waves of only one length; use more, such as 10000")
        return sizes

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | (
            {"rope_type": "rope_factor is 1"} if self.rope_factor == 1 and not self.rope_attention_factor else {}
        )

    @property
    def rotary_dimension(self) -> tuple[str, int]:
        """The key that says how many values of a head turn, and that number."""
        return "head_dim", self.head_size

    def rotate(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        return nn.rotate(x, self.frequencies, positions, scale=self.rotary_scale)

    @property
    def frequencies(self) -> np.ndarray:
        """Linear scaling slows every wave. The others keep those that are short beside the original context."""
        _, size = self.rotary_dimension
        frequencies = self.rope_theta ** -(np.arange(0, size, 2) / size)
        kept = np.zeros(size // 2)
        if self.rope_type == "llama3":  # which blends by a wave's number of turns in that context
            turns = self.rope_original_length * frequencies / (2 * np.pi)
            low, high = self.rope_low_frequency_factor, self.rope_high_frequency_factor
            kept = np.clip((turns - low) / (high - low), 0, 1)
        elif self.rope_type == "yarn":  # which blends by its index (Peng et al., 2023)
            first = max(math.floor(self._pair_that_turns(self.rope_beta_fast)), 0)
            last = min(math.ceil(self._pair_that_turns(self.rope_beta_slow)), size - 1)
            kept = 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (kept + (1 - kept) / self.rope_factor)

    def _pair_that_turns(self, times: float) -> float:
        _, size = self.rotary_dimension
        return size / 2 * math.log(self.rope_original_length / (2 * math.pi * times), self.rope_theta)

    @property
    def rotary_scale(self) -> float:
        """YaRN lengthens the turned values, so that attention stays as sharp over more tokens."""
        if self.rope_type != "yarn":
            return 1.0
        if self.rope_attention_factor is not None:
            return self.rope_attention_factor
        if self.rope_mscale and self.rope_mscale_all_dim:
            return self.sharpening(self.rope_mscale) / self.sharpening(self.rope_mscale_all_dim)
        return self.sharpening(1)

    def sharpening(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(self.rope_factor)

"""Rotary position embedding, with the usual ways to scale it to longer contexts.

transformers' rope functions need its config objects, which take a core about two seconds of CPU to create.
"""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError

Positive = Annotated[float, msgspec.Meta(gt=0)]

_SLAB_POSITIONS = 4096  # The table is made in slabs, since its float64 temporaries could take gigabytes.

_REQUIRED = {
    "default": (),
    "dynamic": (),  # Its angles change only past max_position_embeddings, where no request goes.
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("factor", "short_factor"),
}


class RopeParameters(msgspec.Struct, frozen=True):
    """A config's `rope_parameters`. Zero means that the config gave no value."""

    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]
    original_max_position_embeddings: Annotated[float, msgspec.Meta(gt=1)]
    factor: Positive = 0.0
    low_freq_factor: Positive = 0.0
    high_freq_factor: Positive = 0.0
    attention_factor: Positive = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    mrope_section: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()

    def __post_init__(self) -> None:
        if self.rope_type not in _REQUIRED:
            raise ValueError(
                f"rope_type is {self.rope_type!r}, and only {', '.join(_REQUIRED)} are supported"
            )
        for name in _REQUIRED[self.rope_type]:
            if not getattr(self, name):
                raise ValueError(f"rope_type {self.rope_type!r} needs {name}")

    @property
    def yarn_context(self) -> int:
        """The context length with YaRN, or 0. Configs that add YaRN rarely raise max_position_embeddings."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    def cos_sin(self, head_size: int, positions: int) -> Tensor:
        """Float32 `[positions, head_size]`. The angles are rounded to float32, as they were in training."""
        if self.rope_type == "longrope":
            refuse_long_rope(positions, int(self.original_max_position_embeddings))
        return self.cos_sin_at(head_size, torch.arange(positions)[:, None])

    def cos_sin_at(self, head_size: int, positions: Tensor) -> Tensor:
        """A row for each of `positions`, which has one column, or one for each frequency."""
        frequencies = self._frequencies(head_size)
        table = torch.empty(len(positions), 2, len(frequencies), dtype=torch.float32)
        for start in range(0, len(positions), _SLAB_POSITIONS):
            slab = table[start : start + _SLAB_POSITIONS]
            angles = (positions[start : start + len(slab)].float() * frequencies).double()
            slab[:, 0], slab[:, 1] = angles.cos(), angles.sin()
        return table.flatten(1).mul_(self._attention_scale())

    def rotary_size(self, head_size: int) -> int:
        """Proportional rope pairs elements across the whole head, and turns the later pairs by zero."""
        return head_size if self.rope_type == "proportional" else int(head_size * self.partial_rotary_factor)

    def _frequencies(self, head_size: int) -> Tensor:
        frequencies: Tensor = 1 / self.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if self.rope_type in ("default", "dynamic"):
            return frequencies
        if self.rope_type == "proportional":
            frequencies[int(self.partial_rotary_factor * head_size // 2) :] = 0
            return frequencies / (self.factor or 1)
        if self.rope_type == "longrope":
            if len(self.short_factor) != len(frequencies):
                raise TailraceError(f"short_factor in config.json must hold {len(frequencies)} numbers")
            return frequencies / torch.tensor(self.short_factor)
        slowed = frequencies / self.factor
        if self.rope_type == "linear":
            return slowed
        # llama3 and YaRN scale the low frequencies, keep the high ones, and interpolate in between.
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        if self.rope_type == "llama3":
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        else:
            first, last = self._yarn_ramp(head_size)
            kept = 1 - (torch.arange(len(frequencies)) - first) / (last - first or 0.001)
        return torch.lerp(slowed, frequencies, kept.clamp(0, 1))

    def _yarn_ramp(self, head_size: int) -> tuple[float, float]:
        """Which frequencies turn `beta_fast` and `beta_slow` times in the original context."""
        radians = self.original_max_position_embeddings / (2 * math.pi)
        first, last = (
            head_size / 2 * math.log(radians / turns, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, head_size - 1)

    def _attention_scale(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        stretch = math.log(max(1, self.factor))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (10 + self.mscale * stretch) / (10 + self.mscale_all_dim * stretch)
        return 1 + stretch / 10


class RotaryEmbedding:
    """The cosines and sines that a model's attention layers share, and apply as they store KV."""

    def __init__(self, rope: RopeParameters, head_size: int, positions: int, device: torch.device) -> None:
        self.cos_sin = rope.cos_sin(rope.rotary_size(head_size), positions).to(device)


class MRope:
    """Multimodal RoPE: a token has a position in time, height and width, and each frequency follows one.

    The sections give each axis its number of frequencies, in runs or `interleaved`. A text token has one
    position on all three axes, and so its row here equals that of a `RotaryEmbedding`.
    """

    def __init__(
        self, rope: RopeParameters, head_size: int, usual_sections: tuple[int, ...], *, interleaved: bool
    ) -> None:
        self._rope, self._size = rope, rope.rotary_size(head_size)
        sections, pairs = torch.tensor(rope.mrope_section or usual_sections), torch.arange(self._size // 2)
        if len(sections) != 3 or not (interleaved or sections.sum() == len(pairs)):
            raise TailraceError(
                f"mrope_section in config.json is {sections.tolist()}, but must share {len(pairs)} "
                "frequencies among time, height and width"
            )
        if interleaved:  # Once height or width has had its share, time takes its turns.
            self._axes = pairs % 3 * (pairs // 3 < sections[pairs % 3])
        else:
            self._axes = torch.repeat_interleave(sections)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """The table of tokens whose `positions` are `[tokens, 3]`, on the host."""
        return self._rope.cos_sin_at(self._size, positions[:, self._axes])


def read_rope_parameters(
    settings: dict[str, Any], theta: float = 10000.0, partial_factor: float | None = None
) -> RopeParameters:
    """transformers 4 writes `rope_scaling` and `rope_theta`, and transformers 5 one `rope_parameters`.

    `theta` and `partial_factor` are the family's defaults. A family without the latter turns whole heads.
    """
    given = settings.get("rope_scaling") or settings.get("rope_parameters", {})
    given = {key: value for key, value in msgspec.convert(given, dict[str, Any]).items() if value is not None}
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError("rope_parameters has settings for each kind of layer, and this family has one set")
    longest = settings.get("max_position_embeddings", 2048)
    fallbacks = {
        "rope_type": given.get("type", "default"),
        "rope_theta": settings.get("rope_theta", theta),
        "partial_rotary_factor": settings.get("partial_rotary_factor", partial_factor or 1.0),
        "original_max_position_embeddings": longest,
    }
    overrides = {name: settings[name] for name in ["original_max_position_embeddings"] if name in settings}
    merged = fallbacks | given | overrides
    if merged["rope_type"] == "mrope":  # Qwen2-VL's configs give this name to unscaled frequencies.
        merged["rope_type"] = "default"
    turns_whole_heads = merged["partial_rotary_factor"] == 1 or merged["rope_type"] == "proportional"
    if partial_factor is None and not turns_whole_heads:
        raise ValueError(
            f"partial_rotary_factor is {merged['partial_rotary_factor']}, and only 1 is supported"
        )
    hidden = msgspec.convert(settings.get("rope_parameters", {}), dict[str, Any])
    if hidden.get("rope_theta") not in (None, merged["rope_theta"]):
        raise ValueError("rope_scaling hides the rope_theta in rope_parameters: move its settings there")
    if merged["rope_type"] in ("yarn", "longrope") and "factor" not in merged:
        lengths = msgspec.convert([longest, merged["original_max_position_embeddings"]], list[Positive])
        merged["factor"] = lengths[0] / lengths[1]
    return msgspec.convert(merged, RopeParameters)


def refuse_long_rope(positions: int, original: int) -> None:
    if positions > original:
        raise TailraceError(
            f"rope_type 'longrope' turns every position differently once a sequence passes {original} "
            f"tokens, which would make cached keys wrong: set --max-model-len to {original} or less"
        )

"""The part of config.json that all decoder families share.

Each family restates transformers' defaults in a subclass, because creating one of its config objects imports
enough to add about two seconds of CPU to a core's start.
"""

from collections.abc import Sized
from typing import Any, ClassVar, NamedTuple, Self, get_args

import msgspec

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.layers.linear import Heads


class SplitHeads(NamedTuple):
    """Some heads or groups that tensor-parallel ranks share out, each of them whole."""

    number: int
    name: str  # in the plural, for messages
    repeat: bool = False  # With fewer than there are ranks, several ranks may hold the same one.

    def divide_among(self, ranks: int) -> bool:
        return self.number % ranks == 0 or (self.repeat and ranks % self.number == 0)


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are Llama's. `__post_init__` and `translate` raise ValueError to refuse a config."""

    mlp_matrices: ClassVar[int] = 3  # An MLP has this many matrices, which counts in balancing stages.

    model_type: str
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        """`settings` is a config.json, or the part of one that describes a text model."""
        if isinstance(text := settings.get("text_config"), dict):  # The model also has a vision tower.
            outer = "model_type", "tie_word_embeddings", "vision_config"
            settings = text | {name: settings[name] for name in outer if name in settings}
        # A null turns an optional setting off, such as Mistral's window. Any other null means the default.
        optional = {field.name for field in msgspec.structs.fields(cls) if type(None) in get_args(field.type)}
        settings = {name: value for name, value in settings.items() if value is not None or name in optional}
        try:
            # With "vision", only an image's tokens see later ones.
            require(settings, is_causal=(True,), use_bidirectional_attention=(False, "vision"))
            return msgspec.convert(cls.translate(settings), cls)
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            problem = excerpt(str(error), 300)
            raise TailraceError(f"cannot serve the model that config.json describes: {problem}") from error

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """Refuse the settings that the family does not compute, and give the others their fields' names."""
        return settings

    def __post_init__(self) -> None:
        check_heads(self.heads)

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count)

    @property
    def context_limit(self) -> int:
        return self.max_position_embeddings

    @property
    def split_heads(self) -> list[SplitHeads]:
        """All that --tensor-parallel must divide evenly. A family adds any other kinds that it has."""
        query_heads, kv_heads, _ = self.heads
        return [SplitHeads(query_heads, "attention heads"), SplitHeads(kv_heads, "KV heads", repeat=True)]

    @property
    def layer_width(self) -> float:
        """An average layer's weights, in rows of `hidden_size`, for balancing pipeline stages."""
        query_heads, kv_heads, size = self.heads
        return 2 * (query_heads + kv_heads) * size + self.mlp_matrices * self.intermediate_size

    @property
    def first_stage_layers(self) -> int:
        """So many layers read what only the first pipeline stage has."""
        return 1

    def check_split(self, stages: list[range], tp_size: int) -> None:
        """Raise ValueError, with the option and the reason, for any other split that a family cannot run."""


def check_heads(heads: Heads) -> None:
    query_heads, kv_heads, size = heads
    if query_heads % kv_heads:
        raise ValueError(
            f"num_attention_heads, {query_heads}, is not a multiple of num_key_value_heads, {kv_heads}"
        )
    if size % 2 or not size:
        raise ValueError(f"the head size is {size}, and it must be positive and even")


def check_layer_types(layer_types: Sized | None, layers: int) -> None:
    if layer_types is not None and len(layer_types) != layers:
        raise ValueError(f"layer_types names {len(layer_types)} of {layers} layers")


def require(settings: Settings, **supported: tuple[Any, ...]) -> None:
    """Refuse any of these settings that is present with another value."""
    for name, values in supported.items():
        if name in settings and settings[name] not in values:
            choices = " or ".join(map(repr, values))
            raise ValueError(f"{name} is {settings[name]!r}, and only {choices} is supported")

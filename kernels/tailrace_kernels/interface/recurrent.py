"""The interface for recurrent layers, which keep a state of fixed size in place of keys and values.

Every operation runs the plain recurrence, one token after another, on a float32 state. So the bits depend
neither on the batch nor on how a prompt was chunked. `states` is float32 `[slots, floats]`, and may be a
slice of the columns of a wider tensor. The layout inside a slot is the back end's own.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

NO_STATE = 0
"""As a source, this slot means a state of zeros. As a target, it means that nothing is stored."""

L2_EPSILON = 1e-6
"""The delta rule adds this to the squared length of a query or key before it scales it to unit length."""


class StateBatch(NamedTuple):
    """Sequence `s` owns tokens `starts[s]:starts[s + 1]`, which may be none. Every token has an owner.

    A slot that one sequence writes, no other reads or writes in the same step. A sequence may write its own
    source, once, and a slot that nothing has written may hold NaN.
    """

    starts: Tensor  # int32 [sequences + 1]
    sources: Tensor  # int32 [sequences], the slot with the state before each one's first token
    targets: Tensor  # int32 [tokens], the slot that gets the state after each token


class Convolution(NamedTuple):
    """A causal convolution of each channel. Its state is `(taps - 1) * channels` floats of earlier inputs."""

    weight: Tensor  # float32 [taps, channels]; the last tap takes the token's own input
    bias: Tensor | None  # float32 [channels]
    silu: bool  # whether SiLU follows


class GatedDeltaRule(NamedTuple):
    """A gated delta net. Its state is `value_heads * key_size * value_size` floats."""

    decay_rates: Tensor  # float32 [value_heads], which is `-exp(A_log)`
    dt_bias: Tensor  # float32 [value_heads]
    key_heads: int  # Each serves `value_heads / key_heads` consecutive value heads.
    key_size: int
    value_size: int


class SelectiveScan(NamedTuple):
    """Mamba-2's state-space model. Its state is `heads * head_size * state_size` floats."""

    decay_rates: Tensor  # float32 [heads], which is `-exp(A_log)`
    dt_bias: Tensor  # float32 [heads]
    skip: Tensor  # float32 [heads], which is `D`
    groups: int  # Each has its own `B` and `C`, for `heads / groups` consecutive heads.
    head_size: int
    state_size: int
    dt_limits: tuple[float, float]


class RecurrentKernels(Protocol):
    def allocate(self, layers: int, slots: int, floats: int) -> Tensor:
        """Uninitialized float32 `[layers, slots, floats]`. To `Kernels.gather_blocks`, a slot is a block."""

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, batch: StateBatch) -> Tensor:
        """`[tokens, channels]` to the same."""

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, layer: GatedDeltaRule, states: Tensor, batch: StateBatch
    ) -> Tensor:
        """`qkv` has all query heads, key heads and value heads. `a` and `b` are `[tokens, value_heads]`.

        The result is `[tokens, value_heads * value_size]`. `reference.recurrent` states the arithmetic.
        """

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, layer: SelectiveScan, states: Tensor, batch: StateBatch
    ) -> Tensor:
        """`xbc` has all heads of `x`, all groups of `B` and all of `C`. `dt` is `[tokens, heads]`.

        The result is `[tokens, heads * head_size]`. `reference.recurrent` states the arithmetic.
        """

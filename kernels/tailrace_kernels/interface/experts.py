"""The interface for mixtures of experts. Routing stays on the device, so a step can be replayed."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from tailrace_kernels.quantization import Matrix

PackedExperts = Any
"""A layer's experts in the layout that one back end prefers."""


class Routing(NamedTuple):
    """How a token's router logits choose and weigh its experts. The fields apply in their order."""

    top_k: int
    logit_bias: Tensor | None = None  # float32 [experts]
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None  # float32 [experts], added to the scores for choosing but not weighing
    groups: int = 1  # of consecutive experts; a group's score is the sum of its two best
    top_groups: int = 1  # Only the experts of this many best groups can be chosen.
    renormalize: bool = True  # The chosen scores are divided by `epsilon` plus their sum.
    epsilon: float = 1e-20
    scales: Tensor | None = None  # float32 [experts], a factor for each one's weight

    def check(self, experts: int) -> None:
        """Raise ValueError unless this can choose among `experts`."""
        if not 0 < self.top_groups <= self.groups or experts % self.groups:
            raise ValueError(f"{experts} experts cannot form {self.groups} groups and keep {self.top_groups}")
        if self.top_groups < self.groups == experts:
            raise ValueError(f"a group is ranked by its two best experts, but {experts} groups have one each")
        eligible = experts // self.groups * self.top_groups
        if not 0 < self.top_k <= eligible:
            raise ValueError(f"a token can take from 1 to {eligible} experts, not {self.top_k}")


class Choice(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k], best first
    weights: Tensor  # float32 [tokens, top_k]


class ClampedSwiglu(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + 1)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`."""

    alpha: float
    limit: float


ExpertActivation = Literal["silu", "gelu_tanh", "relu2"] | ClampedSwiglu


class Expert(NamedTuple):
    """`down(activation(gate(x)) * up(x))` or, with no gate, `down(activation(up(x)))`."""

    gate: Matrix | None  # [inner, hidden]
    up: Matrix  # [inner, hidden]
    down: Matrix  # [hidden, inner]
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # of those three; with no gate, the first is unused


def read_alike(count: int, read: Callable[[int], Expert], activation: ExpertActivation) -> Iterator[Expert]:
    """Each expert in turn. Kernels check no shape, so this refuses an expert that is unlike the first."""
    if count < 1:
        raise ValueError(f"a layer needs at least one expert, not {count}")
    for index in range(count):
        expert = read(index)
        tensors = expert.gate, expert.up, expert.down, *(expert.biases or ())[expert.gate is None :]
        shapes = [list(tensor.shape) for tensor in tensors if tensor is not None]
        if index == 0:
            (inner, hidden), ups = expert.up.shape, 1 if expert.gate is None else 2
            wanted = [[inner, hidden]] * ups + [[hidden, inner]]
            wanted += [[inner]] * ups + [[hidden]] if expert.biases else []
        if shapes != wanted:
            raise ValueError(f"the matrices and biases of expert {index} have shapes {shapes}, not {wanted}")
        if expert.gate is None and isinstance(activation, ClampedSwiglu):
            raise ValueError("a clamped SwiGLU needs experts with a gate")
        yield expert


class ExpertKernels(Protocol):
    def route(self, logits: Tensor, routing: Routing) -> Choice:
        """Choose from float32 `[tokens, experts]`. Among equal groups or experts, the lower index wins.

        A row with NaN, as padding may have, still gets distinct experts that exist.
        """

    def pack(self, count: int, read: Callable[[int], Expert], activation: ExpertActivation) -> PackedExperts:
        """`read` gives each expert once, in order, so that only one is ever held unpacked."""

    def apply(self, x: Tensor, experts: PackedExperts, choice: Choice) -> Tensor:
        """The weighted sum of each token's experts, added in float32 in the order of `choice`."""

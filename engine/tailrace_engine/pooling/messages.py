"""What pooling attaches to a request for the core."""

import msgspec


class PoolingParams(msgspec.Struct, frozen=True):
    """The steps that turn an input's hidden states into its result, in the order in which they apply."""

    type: str
    head: str  # the model's layers to apply: `none`, `dense` or `labels`
    dimensions: int
    activation: str = "identity"
    normalize: bool = False


class PoolingWork(msgspec.Struct, frozen=True):
    """A request's inputs lie end to end in its prompt, and this attachment replaces its `outputs`."""

    params: PoolingParams
    inputs: list[tuple[int, int, int]]  # the index, start and end of each input that is still to be computed
    token_type_ids: list[int] | None = None

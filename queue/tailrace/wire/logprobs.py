"""Logprobs for many positions, held in a few flat lists."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn, overload

import msgspec

from tailrace.wire.pydantic_support import ForPydantic


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """One token's log probability under the model's raw distribution. `rank` counts from 1.

    `token_bytes` is set where `decoded_token` has U+FFFD, as it has for part of a character.
    """

    logprob: float
    rank: int
    decoded_token: str | None = None
    token_bytes: bytes | None = None


@Sequence.register
class Logprobs(msgspec.Struct, ForPydantic, omit_defaults=True):
    """Reads as an append-only sequence of `{token_id: Logprob}`, the chosen token first in each.

    Position `i` is `start_indices[i]:end_indices[i]` of the next four lists, so the garbage collector
    tracks the same few objects at any length.
    """

    start_indices: list[int] = []
    end_indices: list[int] = []
    token_ids: list[int] = []
    logprobs: list[float] = []
    ranks: list[int] = []
    decoded_tokens: list[str | None] = []
    token_bytes: dict[str, list[int]] = {}  # by token ID in decimal, for the tokens that read as U+FFFD

    def __len__(self) -> int:
        return len(self.start_indices)

    @overload
    def __getitem__(self, index: int) -> dict[int, Logprob]: ...
    @overload
    def __getitem__(self, index: slice) -> "Logprobs": ...
    def __getitem__(self, index: int | slice) -> "dict[int, Logprob] | Logprobs":
        if isinstance(index, slice):
            part = Logprobs()
            part._copy_positions(self, range(len(self))[index])
            return part
        return {
            self.token_ids[i]: Logprob(
                self.logprobs[i], self.ranks[i], self.decoded_tokens[i], self._bytes_at(i)
            )
            for i in range(self.start_indices[index], self.end_indices[index])
        }

    def _bytes_at(self, item: int) -> bytes | None:
        listed = self.token_bytes and self.token_bytes.get(str(self.token_ids[item]))
        return bytes(listed) if listed else None

    def __iter__(self) -> Iterator[dict[int, Logprob]]:
        return (self[position] for position in range(len(self)))

    def append(self, position: Mapping[int, Logprob] | None) -> None:
        """Add one position. `None` adds an empty one."""
        position = position or {}
        values = position.values()
        self.append_flat(
            position, [v.logprob for v in values], [v.rank for v in values], [v.decoded_token for v in values]
        )
        self.token_bytes |= {str(key): list(v.token_bytes) for key, v in position.items() if v.token_bytes}

    def append_flat(
        self,
        token_ids: Iterable[int],
        logprobs: Iterable[float],
        ranks: Iterable[int],
        decoded_tokens: Iterable[str | None],
    ) -> None:
        """Add one position from parallel values, without building a mapping."""
        self.start_indices.append(len(self.token_ids))
        self.token_ids.extend(token_ids)
        self.logprobs.extend(logprobs)
        self.ranks.extend(ranks)
        self.decoded_tokens.extend(decoded_tokens)
        self.end_indices.append(len(self.token_ids))

    def extend(self, positions: "Logprobs | Iterable[Mapping[int, Logprob] | None]") -> None:
        if isinstance(positions, Logprobs):
            self._copy_positions(positions, range(len(positions)))
        else:
            for position in positions:
                self.append(position)

    def _copy_positions(self, source: "Logprobs", positions: range) -> None:
        first = len(self.token_ids)
        for position in positions:
            span = slice(source.start_indices[position], source.end_indices[position])
            self.append_flat(
                source.token_ids[span], source.logprobs[span], source.ranks[span], source.decoded_tokens[span]
            )
        if known := source.token_bytes:
            self.token_bytes |= {key: known[key] for key in map(str, self.token_ids[first:]) if key in known}

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("Logprobs is append-only: a position cannot be replaced")

    def __delitem__(self, index: object) -> NoReturn:
        raise TypeError("Logprobs is append-only: a position cannot be deleted")

    def insert(self, index: object, value: object) -> NoReturn:
        raise TypeError("Logprobs is append-only: use append or extend")

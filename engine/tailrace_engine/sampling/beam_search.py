"""The host's part of beam search. Its state follows from its rounds, so replaying them resumes a search."""

from collections.abc import Iterable
from dataclasses import dataclass

from tailrace_engine.messages import BeamMove, SamplingParams, TokenLogprobs


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Beam:
    parent: "Beam | None" = None
    token: TokenLogprobs | None = None
    logprob: float = 0.0  # with any penalty, and with nothing for a forced token
    length: int = 0
    penalized: frozenset[int] = frozenset()  # its tokens and the prompt's, if there is a repetition penalty

    def tokens(self) -> list[TokenLogprobs]:
        tokens, beam = [], self
        while beam.parent is not None and beam.token is not None:
            tokens.append(beam.token)
            beam = beam.parent
        return tokens[::-1]


class BeamSearch:
    """Scores and ends beams as transformers does."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Iterable[int] = ()) -> None:
        self.live = [Beam(penalized=frozenset(prompt_token_ids if params.repetition_penalty != 1 else ()))]
        self.ended: list[Beam] = []  # best first
        self.token_count = 0
        self._params = params

    @property
    def done(self) -> bool:
        """Whether no live beam is left, or enough have ended and `early_stopping` expects no better one."""
        params = self._params
        if not self.live:
            return True
        if len(self.ended) < params.beam_width:
            return False
        best, may_grow = self.live[0], params.early_stopping == "never" and params.length_penalty > 0
        hope = best.logprob / (params.max_tokens if may_grow else best.length) ** params.length_penalty
        return params.early_stopping is True or hope <= self._score(self.ended[-1])

    @property
    def num_pending_forks(self) -> int:
        """A search has one beam until the first token that is not forced."""
        forced = self._params.forced_bos_token_id is not None
        return self._params.beam_width - 1 if self.live and self.live[0].length <= forced else 0

    def choose(self, candidates: list[list[TokenLogprobs]]) -> list[BeamMove]:
        """The next round, best first, from each live beam's likeliest next tokens."""
        moves = [BeamMove(parent, token) for parent, tokens in enumerate(candidates) for token in tokens]
        moves.sort(key=lambda move: -self._logprob_after(move))
        width, chosen, continuing = self._params.beam_width, [], 0
        for rank, move in enumerate(moves):
            continues = not self.ends(move)
            if continues or rank < width:
                chosen.append(move)
            continuing += continues
            if continuing == width:
                break
        return chosen

    def ends(self, move: BeamMove) -> bool:
        return bool(self._params.finish_reason(move.token.token_ids[0], self.live[move.parent].length + 1))

    def apply(self, moves: list[BeamMove]) -> None:
        live: list[Beam] = []
        for move in moves:
            parent = self.live[move.parent]
            penalized = parent.penalized and parent.penalized | {move.token.token_ids[0]}
            beam = Beam(parent, move.token, self._logprob_after(move), parent.length + 1, penalized)
            (self.ended if self.ends(move) else live).append(beam)
        self.live = live
        self.ended = sorted(self.ended, key=self._score, reverse=True)[: self._params.beam_width]
        self.token_count += len(moves)

    def _logprob_after(self, move: BeamMove) -> float:
        parent, params = self.live[move.parent], self._params
        if params.forced_token(parent.length) is not None:
            return parent.logprob
        penalty = params.repetition_penalty if move.token.token_ids[0] in parent.penalized else 1.0
        return parent.logprob + move.token.logprobs[0] * penalty

    def _score(self, beam: Beam) -> float:
        return float(beam.logprob / beam.length**self._params.length_penalty)

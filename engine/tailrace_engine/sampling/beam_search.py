"""The host's part of beam search. Its state follows from its rounds, so replaying them resumes a search."""

from dataclasses import dataclass

from tailrace_engine.messages import BeamMove, SamplingParams, TokenLogprobs


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Beam:
    parent: "Beam | None" = None
    token: TokenLogprobs | None = None
    logprob: float = 0.0
    length: int = 0

    def tokens(self) -> list[TokenLogprobs]:
        tokens, beam = [], self
        while beam.parent is not None and beam.token is not None:
            tokens.append(beam.token)
            beam = beam.parent
        return tokens[::-1]


class BeamSearch:
    """Scores and ends beams as transformers does by default."""

    def __init__(self, params: SamplingParams) -> None:
        self.live = [Beam()]
        self.ended: list[Beam] = []  # best first
        self.token_count = 0
        self._params = params

    @property
    def done(self) -> bool:
        """Whether no live beam is left, or the best one would not displace an ended beam if it ended now."""
        if not self.live:
            return True
        full = len(self.ended) == self._params.beam_width
        return full and self._score(self.live[0]) <= self._score(self.ended[-1])

    def choose(self, candidates: list[list[TokenLogprobs]]) -> list[BeamMove]:
        """The next round, best first, from each live beam's likeliest next tokens."""
        moves = [BeamMove(parent, token) for parent, tokens in enumerate(candidates) for token in tokens]
        moves.sort(key=lambda move: -(self.live[move.parent].logprob + move.token.logprobs[0]))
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
            beam = Beam(parent, move.token, parent.logprob + move.token.logprobs[0], parent.length + 1)
            (self.ended if self.ends(move) else live).append(beam)
        self.live = live
        self.ended = sorted(self.ended, key=self._score, reverse=True)[: self._params.beam_width]
        self.token_count += len(moves)

    def _score(self, beam: Beam) -> float:
        return float(beam.logprob / beam.length**self._params.length_penalty)

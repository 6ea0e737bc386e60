"""The sequences of one request, and what becomes of them when a step's tokens arrive."""

from tailrace.errors import RequestError
from tailrace_engine.beam_search import BeamSearch
from tailrace_engine.core_messages import BeamMove, CoreRequest, RequestUpdate, States, TokenLogprobs
from tailrace_engine.grammar import Grammars
from tailrace_engine.ruled_out import no_token_error
from tailrace_engine.scheduling.scheduler import Scheduler
from tailrace_engine.scheduling.sequence import Sequence
from tailrace_engine.scheduling.step_plan import StepPlan, StepResult


class Family:
    """Independent samples. The first prefills the prompt, and the others fork its blocks."""

    def __init__(
        self, request: CoreRequest, outputs: dict[int, list[int]], scheduler: Scheduler, grammars: Grammars
    ) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._request, self._params = request, request.params
        self._scheduler, self._grammars = scheduler, grammars
        prompt, first = request.prompt_token_ids, None
        for index, token_ids in outputs.items():
            self.sequences[index] = self._spawn(index, prompt + token_ids, first, len(prompt) - 1)
            self.sequences[index].states_from = request.states_from.get(index)
            first = first or self.sequences[index]
        if first is not None and self._params.prompt_logprobs is not None and len(prompt) > 1:
            first.score_from = 0
        if self._params.grammar is not None:
            grammars.start(self._params.grammar, list(self.sequences.values()))

    def end(self, index: int | None = None) -> None:
        """End one sample, or all."""
        for ended in list(self.sequences) if index is None else [index]:
            if sequence := self.sequences.pop(ended, None):
                self._scheduler.finish(sequence)
                self._grammars.forget(sequence)

    def withhold_blocks(self, salt: str) -> None:
        """If it has computed any KV, neither that nor what follows from it is found by other requests."""
        if any(sequence.computed for sequence in self.sequences.values()):
            self._request.cache_salt = salt
            for sequence in self.sequences.values():
                sequence.hashes = []

    def guide(self, sequence: Sequence, plan: StepPlan) -> None:
        """Add what the host knows and the device does not, for a lockstep sequence that is about to draw."""
        plan.new_tokens.append((sequence.row, len(sequence.token_ids) - 1, sequence.token_ids[-1]))
        if self._params.grammar is not None:
            plan.token_masks[sequence.row] = self._grammars.mask(sequence)

    def receive(self, sequence: Sequence, row: int, result: StepResult, update: RequestUpdate) -> None:
        """Take the token that a step drew for `sequence`, and report it in `update`."""
        token_id = result.token_ids[row]
        if token_id < 0:
            raise self._no_token(sequence)
        sequence.token_ids.append(token_id)
        update.token_id, update.logprobs = token_id, result.logprobs.get(row)
        if self._params.finish_reason(token_id, len(sequence.token_ids) - sequence.prompt_length):
            self.end(sequence.index)
        elif self._params.grammar is not None and not sequence.lookahead:  # or more tokens may follow
            self._grammars.advance(sequence, [sequence])

    def receive_states(self, sequence: Sequence, states: States, update: RequestUpdate) -> None:
        update.states = self._new_states(sequence, states)

    @staticmethod
    def _new_states(sequence: Sequence, states: States) -> States:
        """Positions are computed again after a preemption, and a prompt's last is by every sample."""
        assert sequence.states_from is not None
        assert states.start <= sequence.states_from
        new = States(sequence.states_from, states.rows[sequence.states_from - states.start :])
        sequence.states_from += len(new.rows)
        return new

    def _no_token(self, sequence: Sequence) -> RequestError:
        mask = None if self._params.grammar is None else self._grammars.mask(sequence)
        return no_token_error(self._params, sequence.token_ids[sequence.prompt_length :], mask)

    def _spawn(self, index: int, token_ids: list[int], donor: Sequence | None, shared: int) -> Sequence:
        lockstep = self._params.grammar is not None or self._params.beam_width > 0
        sequence = Sequence(self._request, index, token_ids, lockstep, donor=donor, donor_tokens=shared)
        self._scheduler.add(sequence)
        return sequence


class BeamFamily(Family):
    """One sequence for each live beam. When all have offered their next tokens, the best go on."""

    def __init__(self, request: CoreRequest, scheduler: Scheduler, grammars: Grammars) -> None:
        self._search = BeamSearch(request.params)
        self._candidates: dict[int, list[TokenLogprobs]] = {}
        for moves in request.beam_rounds:
            self._search.apply(moves)
        outputs = [[token.token_ids[0] for token in beam.tokens()] for beam in self._search.live]
        super().__init__(request, dict(enumerate(outputs)), scheduler, grammars)
        if not request.beam_rounds:
            self.sequences[0].forks_to_come = request.params.beam_width - 1

    def receive(self, sequence: Sequence, row: int, result: StepResult, update: RequestUpdate) -> None:
        self._candidates[sequence.index] = result.beam_candidates[row]
        sequence.awaits_siblings = True
        if len(self._candidates) < len(self.sequences):
            return
        moves = self._search.choose([self._candidates.pop(index) for index in range(len(self.sequences))])
        if not moves and not self._search.ended:
            raise self._no_token(sequence)
        continuing = [move for move in moves if not self._search.ends(move)]
        self._search.apply(moves)
        update.beam_round = moves
        self._branch([] if self._search.done else continuing)

    def _branch(self, moves: list[BeamMove]) -> None:
        """A beam's first child carries on in its sequence, and the others fork it."""
        children: dict[Sequence, list[Sequence]] = {}
        beams = {}
        for index, move in enumerate(moves):
            parent, token_id = self.sequences[move.parent], move.token.token_ids[0]
            if parent in children:
                shared = parent.token_ids[:-1]
                child = self._spawn(index, [*shared, token_id], parent, len(shared))
                child.hashes = parent.hashes.copy()
            else:
                child = parent
                child.token_ids.append(token_id)
                child.index, child.awaits_siblings, child.forks_to_come = index, False, 0
            children.setdefault(parent, []).append(child)
            beams[index] = child
        self.sequences = {index: old for index, old in self.sequences.items() if old not in children}
        self.end()
        self.sequences = beams
        if self._params.grammar is not None:
            for parent, family in children.items():
                self._grammars.advance(parent, family)

"""The sequences of one request, and what each step's result does to them."""

from tailrace.wire.errors import RequestError
from tailrace_engine.core.grammars import Grammars
from tailrace_engine.core.scheduler import Scheduler
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.messages import BeamMove, CoreRequest, RequestUpdate, States, TokenLogprobs
from tailrace_engine.sampling.allowed_tokens import no_token_error
from tailrace_engine.sampling.beam_search import BeamSearch
from tailrace_engine.step_plan import Span, StepPlan, StepResult


class SequenceGroup:
    """Independent samples. The first prefills the prompt, and the others fork its blocks."""

    def __init__(
        self, request: CoreRequest, outputs: dict[int, list[int]], scheduler: Scheduler, grammars: Grammars
    ) -> None:
        self.sequences: dict[int, Sequence] = {}  # by index, until each finishes
        self._request, self._params = request, request.params
        self._scheduler, self._grammars = scheduler, grammars
        prompt, first = request.prompt_token_ids, None
        for index, token_ids in outputs.items():
            self.sequences[index] = self._spawn(index, prompt + token_ids, first, len(prompt) - 1)
            self.sequences[index].states_from = request.states_from.get(index)
            first = first or self.sequences[index]
        if first is not None and self._params.prompt_logprobs is not None and len(prompt) > 1:
            first.prompt_logprobs_from = 0
        if self._params.grammar is not None:
            grammars.start(self._params.grammar, list(self.sequences.values()))

    def finish(self, index: int | None = None) -> None:
        """Finish one sequence, or all."""
        for ended in list(self.sequences) if index is None else [index]:
            if sequence := self.sequences.pop(ended, None):
                self._scheduler.finish(sequence)
                if self._params.grammar is not None:
                    self._grammars.forget(sequence)

    def resalt(self, salt: str) -> None:
        """Keep other requests from finding the KV that this one has computed, or any that follows from it."""
        if any(sequence.num_computed_tokens for sequence in self.sequences.values()):
            self._request.cache_salt = salt
            for sequence in self.sequences.values():
                sequence.block_hashes = []

    def add_host_inputs(self, sequence: Sequence, span: Span, sample: int, plan: StepPlan) -> None:
        """Send a lockstep sequence's last token and its masks. `sample` numbers the span's first sample."""
        plan.new_tokens.append((sequence.row, len(sequence.token_ids) - 1, sequence.token_ids[-1]))
        if self._params.grammar is not None:
            masks = [self._grammars.mask(sequence), *sequence.draft_masks[: span.num_drafts]]
            plan.token_masks.update(enumerate(masks, sample))

    def update(
        self, sequence: Sequence, span: Span, sample: int, result: StepResult, updates: list[RequestUpdate]
    ) -> None:
        """Take in a span's result, and append to `updates`. Raises `RequestError` if the request must end."""
        if span.samples and sample in result.failures:
            raise RequestError("failed", result.failures[sample])
        update = RequestUpdate(self._request.key, sequence.index, cached_tokens=sequence.num_cached_tokens)
        if sequence.prompt_logprobs_from is not None and span.row in result.prompt_logprobs:
            update.prompt_logprobs = result.prompt_logprobs[span.row]
            scored = sequence.prompt_logprobs_from + len(update.prompt_logprobs)
            sequence.prompt_logprobs_from = scored if scored < sequence.prompt_length - 1 else None
        if span.row in result.states:
            self._take_states(sequence, result.states[span.row], update)
        if span.samples:
            self._take_sample(sequence, sample, result, update)
        elif span.start + span.count == sequence.max_length:  # The request wants only its prompt's logprobs.
            self.finish(sequence.index)
        updates.append(update)
        if span.num_drafts:
            self._verify_drafts(sequence, sample, result, updates)

    def _take_sample(
        self, sequence: Sequence, sample: int, result: StepResult, update: RequestUpdate
    ) -> None:
        token_id = result.token_ids[sample]
        if token_id < 0:
            raise self._no_token(sequence)
        sequence.token_ids.append(token_id)
        update.token_id, update.logprobs = token_id, result.logprobs.get(sample)
        if self._params.finish_reason(token_id, len(sequence.token_ids) - sequence.prompt_length):
            self.finish(sequence.index)
        elif self._params.grammar is not None and not sequence.scheduled_drafts:
            self._grammars.advance(sequence, [sequence])

    def _verify_drafts(
        self, sequence: Sequence, first_sample: int, result: StepResult, updates: list[RequestUpdate]
    ) -> None:
        """A draft is accepted if the model sampled the same token, so drafts never change the output."""
        accepted = 0
        for sample, draft in enumerate(sequence.scheduled_drafts, first_sample + 1):
            # A failed sample is left to the next step, since a stop string may end the output before it.
            if sequence.finished or sequence.token_ids[-1] != draft or result.token_ids[sample] < 0:
                break
            update = RequestUpdate(
                self._request.key, sequence.index, cached_tokens=sequence.num_cached_tokens
            )
            self._take_sample(sequence, sample, result, update)
            updates.append(update)
            accepted += 1
        self._scheduler.accept_drafts(sequence, accepted)
        if self._params.grammar is not None and not sequence.finished:
            self._grammars.advance(sequence, [sequence], 1 + accepted)

    def _take_states(self, sequence: Sequence, states: States, update: RequestUpdate) -> None:
        update.states = self._new_states(sequence, states)

    @staticmethod
    def _new_states(sequence: Sequence, states: States) -> States:
        """Drop repeats: preemption computes positions again, and each sample computes the prompt's last."""
        assert sequence.states_from is not None
        assert states.start <= sequence.states_from
        new = States(sequence.states_from, states.rows[sequence.states_from - states.start :])
        sequence.states_from += len(new.rows)
        return new

    def _no_token(self, sequence: Sequence) -> RequestError:
        mask = None if self._params.grammar is None else self._grammars.mask(sequence)
        return no_token_error(self._params, sequence.token_ids[sequence.prompt_length :], mask)

    def _spawn(self, index: int, token_ids: list[int], parent: Sequence | None, shared: int) -> Sequence:
        lockstep = self._params.grammar is not None or self._params.beam_width > 0
        sequence = Sequence(
            self._request, index, token_ids, lockstep, fork_parent=parent, num_forked_tokens=shared
        )
        self._scheduler.add(sequence)
        return sequence


class BeamGroup(SequenceGroup):
    """One sequence for each live beam. When every beam has its candidates, the best of them go on."""

    def __init__(self, request: CoreRequest, scheduler: Scheduler, grammars: Grammars) -> None:
        self._search = BeamSearch(request.params, request.prompt_token_ids)
        self._candidates: dict[int, list[TokenLogprobs]] = {}
        for moves in request.beam_rounds:
            self._search.apply(moves)
        outputs = [[token.token_ids[0] for token in beam.tokens()] for beam in self._search.live]
        super().__init__(request, dict(enumerate(outputs)), scheduler, grammars)
        self.sequences[0].num_pending_forks = self._search.num_pending_forks

    def _take_sample(
        self, sequence: Sequence, sample: int, result: StepResult, update: RequestUpdate
    ) -> None:
        self._candidates[sequence.index] = result.beam_candidates[sample]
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
        """A beam's first child carries on in the beam's sequence, and the other children fork it."""
        children: dict[Sequence, list[Sequence]] = {}
        beams = {}
        for index, move in enumerate(moves):
            parent, token_id = self.sequences[move.parent], move.token.token_ids[0]
            if parent in children:
                shared = parent.token_ids[:-1]
                child = self._spawn(index, [*shared, token_id], parent, len(shared))
                child.block_hashes = parent.block_hashes.copy()
            else:
                child = parent
                child.token_ids.append(token_id)
                child.index, child.awaits_siblings = index, False
                child.num_pending_forks = self._search.num_pending_forks
            children.setdefault(parent, []).append(child)
            beams[index] = child
        self.sequences = {index: old for index, old in self.sequences.items() if old not in children}
        self.finish()
        self.sequences = beams
        if self._params.grammar is not None:
            for parent, its_children in children.items():
                self._grammars.advance(parent, its_children)

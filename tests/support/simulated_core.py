"""The real scheduler over a simulated runner, and what each request must get from it."""

from collections import defaultdict

from msgspec.structs import replace

from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.specs import FullAttentionSpec, RecurrentSpec, SlidingWindowSpec
from tailrace_engine.messages import CoreInfo, CoreRequest, SamplingParams
from tailrace_engine.sampling.beam_search import BeamSearch
from tailrace_engine.startup import start_core
from tests.support.simulated_runner import SimulatedRunner, beam_candidates, next_token

VOCABULARY = 12


def make_core(
    *,
    blocks=64,
    block_size=4,
    seqs=8,
    budget=32,
    overrun=0,
    swap=0,
    stages=1,
    windows=(0,),
    recurrent=False,
    proposer=None,
    **options,
):
    """There is a KV group for each of `windows`, of which 0 stands for full attention."""
    info = CoreInfo(
        "cpu", "simulated", VOCABULARY, blocks * block_size, seqs, budget, block_size, blocks, swap
    )
    info = replace(info, max_step_tokens=budget + overrun, overrun_tokens=overrun)
    specs = tuple(SlidingWindowSpec(1, 1, 1, w) if w else FullAttentionSpec(1, 1, 1) for w in windows)
    specs = (RecurrentSpec(1), *specs) if recurrent else specs
    runner = SimulatedRunner(replace(info, stages=stages, kv_specs=specs, blocks_per_state=3))
    return start_core(Checkpoint("simulated", "", ""), EngineConfig(**options), runner, proposer), runner


def make_request(key, prompt, max_tokens, *, n=1, priority=0, salt="", **params):
    return CoreRequest(
        key=key,
        prompt_token_ids=prompt,
        params=SamplingParams(max_tokens=max_tokens, **params),
        outputs={index: [] for index in range(n)},
        seed=100 * key,
        priority=priority,
        arrival_ms=key,
        cache_salt=salt,
    )


def expected_events(request):
    """The events that the request produces when run alone, worked out with no scheduler."""
    params, prompt, events = request.params, request.prompt_token_ids, {}
    if params.prompt_logprobs is not None:
        events["scored"] = list(range(1, len(prompt)))
    if params.beam_width:
        search, events["rounds"] = BeamSearch(params), []
        while not search.done:
            beams = [prompt + [token.token_ids[0] for token in beam.tokens()] for beam in search.live]
            events["rounds"].append(search.choose([beam_candidates(beam, VOCABULARY) for beam in beams]))
            search.apply(events["rounds"][-1])
    elif params.max_tokens:
        for index in request.outputs:
            tokens = events[index] = []
            while len(tokens) < params.max_tokens and not params.eos_token_ids & set(tokens):
                tokens.append(next_token(prompt + tokens, request.seed + index, VOCABULARY))
    return events


def record(events, step):
    for update in step.updates:
        assert update.failure is None
        if update.token_id is not None:
            events[update.key][update.index].append(update.token_id)
        if update.beam_round is not None:
            events[update.key]["rounds"].append(update.beam_round)
        for token in update.prompt_logprobs or ():
            events[update.key]["scored"].append(token.token_ids[0])


def drain(core):
    events = defaultdict(lambda: defaultdict(list))
    while core.has_work:
        record(events, core.step())
    return events

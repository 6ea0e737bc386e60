import pytest

from tailrace_engine.models.smolvlm import SiglipEncoder
from tests.support.engines import ask, content
from tests.support.images import TILE_PATCHES, TILE_TOKENS, file_of, greedy, look, noise, opened

ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


@pytest.fixture
def encoded(monkeypatch):
    """The tiles that the vision encoder has run on, in any core that the test makes."""
    tiles, encode = [], SiglipEncoder.encode
    monkeypatch.setattr(SiglipEncoder, "encode", lambda *args: tiles.append(args[1]) or encode(*args))
    return tiles


@pytest.mark.parametrize(
    "options",
    [
        {"max_step_tokens": 1},
        {"max_step_tokens": 7, "image_cache_bytes": 1},
        {"max_step_tokens": 40, "run_ahead": True, "cuda_graphs": True},
        {"kv_cache_tokens": 256, "preemption": "recompute", "prefix_caching": False},
        {"kv_cache_tokens": 256, "preemption": "swap", "swap_tokens": 512},
    ],
    ids=str,
)
def test_chunks_neighbours_and_preemption_change_no_bit(rig, options):
    requests = [
        look(noise(1), "and", noise(2), sampling=greedy(20, prompt_logprobs=0)),
        ask("Paris is", max_tokens=90, ignore_eos=True, logprobs=0),
        look(noise(3), sampling=greedy(90)),
        look(noise(1), sampling=greedy(6, beam_width=2)),
    ]
    core = rig.core(**options)
    together = rig.run(requests, core)
    assert [content(result) for result in together] == [content(rig.one(request)) for request in requests]
    assert bool(core.load().preemptions) == ("preemption" in options)


def test_the_prefix_cache_knows_the_image(rig):
    core = rig.core()
    changed = noise(1)
    changed.paste((0, 0, 0), (0, 0, 2, 2))
    requests = [look(image, "What is in it?") for image in (noise(1), changed, file_of(noise(1), "BMP"))]
    assert len({tuple(opened(rig, request).prompt_token_ids) for request in requests}) == 1
    first, other, same = (rig.one(request, core) for request in requests)
    assert (first.usage.cached_tokens, other.usage.cached_tokens) == (0, 0)
    assert other.outputs != first.outputs
    assert same.usage.cached_tokens > 5 * TILE_TOKENS
    assert same.outputs == first.outputs
    no_image = rig.one(ask(opened(rig, requests[0]).prompt_token_ids, max_tokens=1), core)
    assert no_image.usage.cached_tokens == 0


def test_a_tile_is_encoded_once_whatever_its_position_but_not_across_salts(rig, encoded):
    core = rig.core(prefix_caching=False, max_step_tokens=5)
    rig.run([look(noise(1)), look("Elsewhere", noise(1), noise(1))], core)
    assert len(encoded) == 5
    rig.one(look(noise(1), cache_salt="another"), core)
    assert len(encoded) == 10


def test_the_encoder_cache_drops_the_tile_that_was_used_longest_ago(rig, encoded):
    core = rig.core(prefix_caching=False, image_cache_bytes=2 * TILE_TOKENS * 64 * 4)
    counts = []
    for seed in 1, 2, 1, 3, 1, 2:
        rig.one(look(noise(seed), **ONE_TILE), core)
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(("step_tokens", "tiles"), [(TILE_PATCHES - 1, 1), (3 * TILE_PATCHES, 3)])
def test_a_step_encodes_few_tiles_and_other_requests_decode_between_them(rig, encoded, step_tokens, tiles):
    core = rig.core(max_step_tokens=step_tokens)
    text = opened(rig, ask("Paris", max_tokens=200, ignore_eos=True), core)
    core.add(text)
    pending = set()
    for seed in range(4):
        core.add(request := opened(rig, look(noise(seed), sampling=greedy(1)), core))
        pending.add(request.key)
    per_step = []
    while pending:
        before = len(encoded)
        drew = {update.key for update in core.step().updates if update.token_id is not None}
        assert text.key in drew
        pending -= drew
        per_step.append(len(encoded) - before)
    assert (max(per_step), sum(per_step)) == (tiles, 20)

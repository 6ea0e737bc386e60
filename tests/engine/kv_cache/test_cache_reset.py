from tests.support.engines import ask


def test_no_kv_from_before_a_reset_is_reused_not_even_a_running_requests(rig):
    core = rig.core(run_ahead=True)
    size, prompt = core.info.block_size, list(range(3, 3 + 2 * core.info.block_size))
    request = ask(prompt, max_tokens=3 * size, ignore_eos=True)
    expected = rig.one(request).outputs[0].token_ids
    running = rig.frontend.process_inputs(request, core.info, seed=0, priority=0, arrival_ms=0, progress=[])
    core.add(running.core_request)
    updates = core.step().updates + core.step().updates

    assert core.reset_prefix_cache() == 2
    while core.has_work:
        updates += core.step().updates
    assert [update.token_id for update in updates] == expected
    assert rig.one(ask([*prompt, 3], max_tokens=1), core).usage.cached_tokens == 0
    # The prompt's blocks are the new ones. Those of the output grew from the old, and are not found.
    assert rig.one(ask(prompt + expected, max_tokens=1), core).usage.cached_tokens == 2 * size

import random
from collections import Counter

import pytest

from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.specs import NULL_BLOCK


def find_prefix(pool, hashes):
    return pool.cached_blocks(hashes[: pool.longest_hit(hashes, len(hashes))])


def test_random_use_agrees_with_a_simple_model():
    for seed in range(50):
        generator = random.Random(seed)
        pool, holders, contents = BlockPool(12), [], {}
        for _ in range(300):
            held = Counter(block for blocks in holders for block in blocks)
            assert pool.num_free == 12 - len(held)
            assert all(pool._references[block] == held[block] for block in range(13))
            if holders and generator.random() < 0.45:
                pool.release(holders.pop(generator.randrange(len(holders))))
                continue
            stem = generator.randrange(4)
            hashes = [bytes([stem, place]) for place in range(generator.randint(1, 5))]
            shared = find_prefix(pool, hashes)
            assert [contents[block] for block in shared] == hashes[: len(shared)]
            fits = pool.cost(shared, len(hashes) - len(shared)) <= pool.num_free
            assert fits == (len(held.keys() | shared) + len(hashes) - len(shared) <= 12)
            if fits:
                blocks = pool.acquire(shared, len(hashes) - len(shared))
                holders.append(blocks)
                for block, block_hash in list(zip(blocks, hashes, strict=True))[len(shared) :]:
                    assert block != NULL_BLOCK
                    assert block not in held
                    contents[block] = block_hash
                    pool.cache(block, block_hash)


def test_the_least_recently_freed_chain_is_evicted_from_its_tail():
    pool = BlockPool(4)
    for chain in ([b"a0", b"a1"], [b"b0", b"b1"]):
        blocks = pool.acquire([], 2)
        for block, block_hash in zip(blocks, chain, strict=True):
            pool.cache(block, block_hash)
        pool.release(blocks)
    pool.acquire([], 1)
    assert len(find_prefix(pool, [b"a0", b"a1"])) == 1
    assert len(find_prefix(pool, [b"b0", b"b1"])) == 2


def test_freeing_twice_is_caught():
    pool = BlockPool(2)
    blocks = pool.acquire([], 1)
    pool.release(blocks)
    with pytest.raises(RuntimeError, match="freed twice"):
        pool.release(blocks)

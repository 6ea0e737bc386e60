from itertools import takewhile

import pytest

from benchmarks.workloads import SHAPES, ordinary_tokens, read_jobs, rounds
from tailrace import TailraceError

TOKENS = ordinary_tokens(49152)


@pytest.mark.parametrize(
    ("name", "requests", "prompt", "output", "shared"),
    [
        ("single", 1, (64, 64), (128, 128), 64),
        ("mixed", 64, (32, 256), (32, 192), 0),
        ("shared-prefix", 32, (1040, 1072), (64, 64), 1024),
        ("long-prompt", 4, (2048, 2048), (16, 16), 0),
    ],
)
def test_a_named_workload_has_its_documented_shape(name, requests, prompt, output, shared):
    (jobs,) = rounds(name, TOKENS, range(1))
    prompts = [job.prompt_token_ids for job in jobs]
    assert len(jobs) == requests
    assert (min(map(len, prompts)), max(map(len, prompts))) == prompt
    assert (min(job.max_tokens for job in jobs), max(job.max_tokens for job in jobs)) == output
    columns = zip(*prompts, strict=False)
    assert len(list(takewhile(lambda column: len(set(column)) == 1, columns))) == shared


@pytest.mark.parametrize("name", SHAPES)
def test_rounds_do_the_same_work_on_prompts_that_no_other_round_has_cached(name):
    first, second = rounds(name, TOKENS, range(2))
    assert [first] == rounds(name, TOKENS, range(1))
    sizes = [[(len(job.prompt_token_ids), job.max_tokens) for job in jobs] for jobs in (first, second)]
    assert sizes[0] == sizes[1]
    starts = [{tuple(job.prompt_token_ids[:2]) for job in jobs} for jobs in (first, second)]
    assert not starts[0] & starts[1]


def test_rounds_of_a_file_differ_in_the_first_token_and_keep_shared_prefixes(tmp_path):
    path = tmp_path / "shared.jsonl"
    path.write_text("".join(f'{{"prompt_token_ids": [7, 8, {last}], "max_tokens": 2}}\n' for last in (1, 2)))
    first_tokens = set()
    for one, other in rounds(str(path), TOKENS, range(3)):
        assert (one.prompt_token_ids[1:], other.prompt_token_ids[1:]) == ([8, 1], [8, 2])
        assert one.prompt_token_ids[0] == other.prompt_token_ids[0]
        first_tokens.add(one.prompt_token_ids[0])
    assert len(first_tokens) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no request"),
        ("\nnot json", "line 2"),
        ('{"prompt_token_ids": [], "max_tokens": 1}', "prompt_token_ids"),
        ('{"prompt_token_ids": [1]}', "max_tokens"),
    ],
)
def test_a_bad_workload_file_is_refused_with_the_cause(tmp_path, content, message):
    path = tmp_path / "bad.jsonl"
    path.write_text(content)
    with pytest.raises(TailraceError, match=message):
        read_jobs(path)

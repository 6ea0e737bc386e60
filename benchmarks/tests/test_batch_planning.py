import pytest
from transformers import AutoTokenizer

from benchmarks.batch_planning import fleet, make_bodies, prompt_tokens, run_tailrace

DOCUMENTS, DOCUMENT_TOKENS = 16, 640


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("workers", [1, 4])
async def test_no_worker_computes_a_document_twice_though_few_fit_its_cache(tiny_model, workers):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    bodies = make_bodies(tokenizer, DOCUMENTS, DOCUMENT_TOKENS, output_tokens=2)
    total, ideal = prompt_tokens(tokenizer, bodies)
    async with fleet(tiny_model, workers, kv_cache_tokens=4 * DOCUMENT_TOKENS) as url:
        run = await run_tailrace("planned", url, bodies)
    # How often an idle worker joins in on another's document depends on timing.
    allowed = 1.1 * ideal + (workers - 1) * DOCUMENTS * DOCUMENT_TOKENS
    assert ideal <= run.computed_prompt_tokens <= allowed < 0.6 * total

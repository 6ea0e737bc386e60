"""vLLM's offline API, as the peer of `benchmarks.batch_planning`."""

import argparse
import json
import os
from functools import partial
from typing import Any

from benchmarks.peers.channel import serve


def answer(llm: Any, question: dict[str, Any]) -> dict[str, Any]:
    """Runs chat bodies in the order given, from an empty prefix cache."""
    from vllm import SamplingParams

    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM did not empty its prefix cache")
    bodies, cache = question["bodies"], llm.llm_engine.vllm_config.cache_config
    sampling = [SamplingParams(temperature=0, max_tokens=b["max_tokens"], ignore_eos=True) for b in bodies]
    outputs = llm.chat([body["messages"] for body in bodies], sampling, use_tqdm=False)
    return {
        "cache_tokens": (cache.num_gpu_blocks - 1) * cache.block_size,
        "computed_prompt_tokens": sum(len(o.prompt_token_ids) - o.num_cached_tokens for o in outputs),
        "texts": [output.outputs[0].text for output in outputs],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", help="NAME=JSON for vllm.LLM, such as max_num_seqs=64")
    parser.add_argument("--model", required=True)
    parser.add_argument("--cache-tokens", type=int, required=True)
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_intermixed_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from vllm import LLM  # It reads those variables as it is imported.

    llm = LLM(
        options.model,
        dtype=options.dtype,
        block_size=options.block_size,
        num_gpu_blocks_override=options.cache_tokens // options.block_size + 1,  # One is vLLM's null block.
        enable_prefix_caching=True,
        generation_config="vllm",
        **{name: json.loads(value) for name, value in (text.split("=", 1) for text in options.options)},
    )
    serve(partial(answer, llm))


if __name__ == "__main__":
    main()

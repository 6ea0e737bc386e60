"""OpenVINO GenAI's continuous batching, as a target of `benchmarks.serving`."""

import argparse
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.peers.channel import serve

_WORTH_SHARING = 64  # tokens of a common prefix


def generate(pipeline: Any, prefix_caching: bool, question: dict[str, Any]) -> list[dict[str, Any]]:
    if question["sampling"]:
        sys.exit("this script decodes greedily, and takes no --sampling")
    jobs = question["jobs"]
    prompts = [job["prompt_token_ids"] for job in jobs]
    traces: list[dict[str, Any]] = [
        {"deliveries": [], "prompt_tokens": len(prompt), "output_tokens": 0} for prompt in prompts
    ]
    handles: list[Any] = []
    started = time.perf_counter()

    def add_up_to(count: int) -> None:
        for number in range(len(handles), count):
            config = openvino_genai.GenerationConfig()
            config.max_new_tokens, config.ignore_eos = jobs[number]["max_tokens"], True
            tokens = openvino.Tensor(np.array([prompts[number]], np.int64))
            handles.append(pipeline.add_request(number, tokens, config))

    # OpenVINO shares only a prefix that it has computed, so the others wait for the first request's prefill.
    shares_prefix = prefix_caching and len({tuple(prompt[:_WORTH_SHARING]) for prompt in prompts}) == 1
    add_up_to(1 if shares_prefix else len(jobs))
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter() - started
        for handle, trace in zip(handles, traces, strict=False):
            while handle.can_read():
                if count := sum(len(output.generated_ids) for output in handle.read().values()):
                    trace["output_tokens"] += count
                    trace["deliveries"].append(now)
                    trace["ended"] = now
        if traces[0]["deliveries"]:
            add_up_to(len(jobs))
    return traces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="what `optimum-cli export openvino` wrote")
    parser.add_argument("properties", nargs="*", help="NAME=VALUE, such as KV_CACHE_PRECISION=f16")
    parser.add_argument("--max-seqs", type=int, default=64)
    parser.add_argument("--max-step-tokens", type=int, default=512)
    parser.add_argument("--cache-gigabytes", type=int, default=2)
    parser.add_argument("--prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_intermixed_args()
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_seqs = options.max_seqs
    scheduler.max_num_batched_tokens = options.max_step_tokens
    scheduler.cache_size = options.cache_gigabytes
    scheduler.enable_prefix_caching = options.prefix_caching
    properties = dict(text.split("=", 1) for text in options.properties)
    pipeline = openvino_genai.ContinuousBatchingPipeline(options.folder, scheduler, "CPU", properties)
    serve(partial(generate, pipeline, options.prefix_caching))


if __name__ == "__main__":
    main()

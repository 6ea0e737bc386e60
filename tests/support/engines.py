"""Drives the frontend and the core as a worker does, with the stored progress in view."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec

from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, Request, Result, Sampling
from tailrace.wire.parsed import ParsedMerger
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import EngineConfig
from tailrace_engine.startup import start_core, start_frontend


def ask(prompt, output=None, cache_salt=None, **sampling):
    """A request from text or token IDs. It is greedy unless it says otherwise."""
    source = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    sampling = Sampling(**{"temperature": 0} | sampling)
    return Request(**source, output=output, cache_salt=cache_salt, sampling=sampling)


@dataclass
class Stream:
    """What Redis would hold for one request."""

    request: Request
    priority: int = 0
    entries: list = field(default_factory=list)
    progress: list = field(default_factory=list)

    @property
    def finished(self):
        return bool(self.entries) and self.entries[-1].finished

    def merged(self):
        """The whole result. Fails on a gap, a repeat, or anything after an end."""
        assert [entry.finished for entry in self.entries] == [False] * (len(self.entries) - 1) + [True]
        if self.request.output == "cumulative":
            return self.entries[-1]
        outputs, parsed = {}, {}
        for part in (part for entry in self.entries for part in entry.outputs):
            whole = outputs.setdefault(part.index, Output(index=part.index))
            assert whole.finish_reason is None
            assert (part.offset, part.text_offset) == (len(whole.token_ids), len(whole.text.encode()))
            whole.token_ids += part.token_ids
            whole.text += part.text
            parsed.setdefault(part.index, ParsedMerger("", 0)).add(part)
            if part.logprobs is not None:
                whole.logprobs = whole.logprobs or Logprobs()
                whole.logprobs.extend(part.logprobs)
            whole.cumulative_logprob = part.cumulative_logprob
            whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason
        for index, whole in outputs.items():
            parsed[index].add_to(whole)
        scored = [entry.prompt_logprobs for entry in self.entries if entry.prompt_logprobs is not None]
        assert len(scored) <= 1
        return msgspec.structs.replace(
            self.entries[-1],
            outputs=[outputs[index] for index in sorted(outputs)],
            prompt_logprobs=scored[0] if scored else None,
        )


def content(result: Result):
    """The part of a result that must not depend on how the request was scheduled."""
    usage = result.usage
    return result.outputs, result.prompt_logprobs, result.error, usage.prompt_tokens, usage.completion_tokens


class Rig:
    def __init__(self, model, **limits):
        self.checkpoint = resolve(model)
        self.frontend = start_frontend(self.checkpoint, EngineConfig(model=model, **limits))
        self._default_core = None

    def core(self, **options):
        """Back-off goes by the clock, so only a test that asks for drafts gets steps that vary with it."""
        defaults = {"device": "cpu", "kv_cache_tokens": 8192, "ngram_speculation": False}
        return start_core(self.checkpoint, EngineConfig(**defaults | options))

    @property
    def default_core(self):
        self._default_core = self._default_core or self.core()
        return self._default_core

    def run(self, requests, core=None):
        streams = [Stream(request) for request in requests]
        self.serve(streams, core or self.default_core)
        return [stream.merged() for stream in streams]

    def one(self, request, core=None):
        return self.run([request], core)[0]

    def serve(self, streams, core, steps=100_000):
        """Take up the unfinished streams from their progress. After `steps`, drop them as a crash would."""
        live = {}
        for number, stream in enumerate(streams):
            if not stream.finished:
                generation = self.frontend.process_inputs(
                    stream.request,
                    core.info,
                    seed=1000 * number,
                    priority=stream.priority,
                    arrival_ms=1,
                    progress=stream.progress,
                )
                if generation.core_request is None:
                    stream.entries.append(generation.take_output()[0])
                    continue
                core.add(generation.core_request)
                live[generation.key] = generation, stream
        while core.has_work and steps:
            step = core.step()
            steps -= bool(step.updates)
            for update in step.updates:
                live[update.key][0].process_output(update, step, core)
            for key in {update.key for update in step.updates}:
                generation, stream = live[key]
                result, progress = generation.take_output()
                stream.entries += [result] if result else []
                stream.progress += [progress] if progress else []
        for key in live:
            core.abort(key)
        while core.has_work:
            core.step()
        assert core.load().free_blocks == core.info.kv_blocks


@contextmanager
def split(rig, **options):
    core = rig.core(threads=1, **options)
    try:
        yield core
    finally:
        core.runner.close()

"""Validates a request to T5 or BART. Its prompt is the encoder's input, and the decoder starts afresh."""

import hashlib
import re
from array import array

from msgspec.structs import replace

from tailrace.wire.messages import Request, Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import too_large, unsupported
from tailrace_engine.frontend.output_processor import GenerationState
from tailrace_engine.frontend.sampling_params import SamplingParamsBuilder
from tailrace_engine.messages import CoreInfo, CoreRequest, EncoderInput, Grammar
from tailrace_engine.seq2seq.generation_config import BEAMS_TAKE, read_generation_config
from tailrace_engine.seq2seq.prompt_processor import SourceProcessor

_SERVED_FIELDS = {
    *("prompt", "prompt_token_ids", "messages", "chat_template_kwargs", "task", "sampling", "output"),
    *("continuous_usage", "return_token_matrix", "return_prompt_token_ids", "cache_salt", "trace_headers"),
    *("parallel_tool_calls", "reasoning_effort"),  # These ask nothing of a model that cannot call or reason.
}
_START_RULE = re.compile(r"^(start *:|root *::=)", re.MULTILINE)  # in Lark, or in GBNF


class Seq2SeqProcessor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, prompts: SourceProcessor) -> None:
        self._checkpoint, self._prompts, self._reuses_kv = checkpoint, prompts, config.prefix_caching
        self._defaults = read_generation_config(checkpoint)
        self._params = SamplingParamsBuilder(checkpoint, config, prompts.tokenizer, BEAMS_TAKE)

    def process(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> GenerationState:
        _check_fields(request)
        given, tokenizer = request.sampling or Sampling(), self._prompts.tokenizer
        source = self._prompts.source_tokens(request, info, base.arrival_ms)
        prompt = self._defaults.decoder_prompt(given)
        room = info.context_limit - len(prompt)
        sampling = self._defaults.fill_in(given, len(source), room)
        if (sampling.max_tokens or 0) > room:
            raise too_large(f"sampling.max_tokens is {sampling.max_tokens}, and this model's limit is {room}")
        sampling.truncate_prompt_tokens = sampling.truncation_side = None
        request = replace(request, sampling=sampling)
        params = self._defaults.add_rules(self._params.build(request, len(prompt), info), given, source)
        if params.grammar and tokenizer.drops_first_space:
            params = replace(params, grammar=_after_a_space(params.grammar))

        salt = repr((base.cache_salt, None if self._reuses_kv else base.key))
        digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest() + array("i", source).tobytes())
        work = replace(
            base,
            prompt_token_ids=prompt,
            params=params,
            cache_salt=digest.hexdigest(),  # The decoder's KV depends on the whole source.
            encoder_input=EncoderInput(digest.digest(), source, len(source)),
        )
        asked = given.beam_width is not None
        return GenerationState(request, work, tokenizer, self._checkpoint, progress, asked_for_beams=asked)


def _check_fields(request: Request) -> None:
    if request.task not in (None, "generate"):
        raise unsupported(f"task {request.task} is not served by an encoder-decoder model")
    for field in request.__struct_fields__:
        value = getattr(request, field)
        is_unset = value is None or value is False or (isinstance(value, list | dict) and not value)
        is_neutral = field == "tool_choice" and value in ("none", "auto")
        if not (field in _SERVED_FIELDS or is_unset or is_neutral):
            raise unsupported(f"{field} is not served by an encoder-decoder model")
    if request.sampling and request.sampling.prompt_logprobs is not None:
        raise unsupported(
            "sampling.prompt_logprobs, which an echo needs for logprobs or for token IDs, is not served: an "
            "encoder reads the prompt whole, and predicts none of its tokens"
        )


def _after_a_space(grammar: Grammar) -> Grammar:
    """Such a model's first word has a space before it, as every word has, which its text then loses."""
    if not (rule := _START_RULE.search(grammar.text)):
        return grammar
    name, sign = ("start", ":") if rule[1].startswith("start") else ("root", " ::=")
    if grammar.is_source and len(re.findall(rf'(?<![\w"-]){name}(?![\w"-])', grammar.text)) > 1:
        return grammar  # The rule may refer to itself, and would then ask for spaces inside the text.
    spaced = f'{name}{sign} " " afterspace\nafterspace{sign}'
    return replace(grammar, text=grammar.text[: rule.start()] + spaced + grammar.text[rule.end() :])

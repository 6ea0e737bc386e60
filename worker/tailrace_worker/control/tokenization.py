"""The control methods that lend a worker's tokenizer to callers that have none, such as the gateway."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from tailrace.control.inbox import Call
from tailrace.control.methods import Arguments, DetokenizeArguments, Text, TokenizeArguments, Tokens
from tailrace.wire.errors import RequestError
from tailrace_engine.frontend.chat.messages import has_images
from tailrace_engine.frontend.input_processor import check_fits
from tailrace_engine.frontend.tokenizer import check_token_ids
from tailrace_worker.core.client import CoreClient
from tailrace_worker.preprocess import LONG_TEXT_BYTES, Preprocessor

T = TypeVar("T")

# A caller counts tokens to learn whether a text fits, so the text may be longer than the context.
# Tokenizing takes some hundreds of bytes of memory for each token, so there is still a limit.
_MAX_TOKENS = 2**18


class TokenizerMethods:
    """The work shares the threads that prepare requests, and so their bounds on memory."""

    def __init__(self, core: CoreClient, preprocessor: Preprocessor) -> None:
        self._core, self._preprocessor = core, preprocessor

    async def tokenize(self, arguments: TokenizeArguments, call: Call) -> Tokens:
        request, info, prompts = arguments.request, self._core.info, self._preprocessor.frontend.prompts
        if request.prompt_embeds is not None or request.mm_inputs is not None or request.audio is not None:
            raise RequestError("unsupported", "only a prompt or messages can be tokenized")
        # The context limit is also what bounds the memory of a chat's images.
        is_media = has_images(request)
        limits = info if is_media else replace(info, context_limit=max(info.context_limit, _MAX_TOKENS))

        def work() -> Tokens:
            if request.prompt is None:
                token_ids, _ = prompts.process(request, limits, int(time.time() * 1000), False)
            else:
                token_ids = prompts.encode_text(request.prompt, limits, arguments.add_special_tokens)
            check_fits(len(token_ids), limits, qualifier="")
            return Tokens(
                count=len(token_ids),
                max_model_len=info.context_limit,
                tokens=[] if arguments.count_only else token_ids,
                token_strs=prompts.tokenizer.token_names(token_ids) if arguments.return_token_strs else None,
            )

        return await self._in_thread(work, call, arguments.tenant, is_media)

    async def detokenize(self, arguments: DetokenizeArguments, call: Call) -> Text:
        def work() -> Text:
            check_token_ids(arguments.tokens, "tokens", self._core.info)
            return Text(self._preprocessor.frontend.prompts.tokenizer.decode(arguments.tokens))

        return await self._in_thread(work, call, arguments.tenant)

    async def tokenizer_info(self, arguments: Arguments, call: Call) -> dict[str, Any]:
        return self._preprocessor.frontend.prompts.tokenizer.describe()

    async def _in_thread(
        self, work: Callable[[], T], call: Call, tenant: str | None, is_media: bool = False
    ) -> T:
        def unless_expired() -> T:
            if time.monotonic() >= call.expires:
                raise RequestError("deadline_exceeded", "the call's deadline passed before it was run")
            return work()

        pool = self._preprocessor.pool(is_media=is_media, is_long=call.size > LONG_TEXT_BYTES)
        return await pool.run(unless_expired, owner=(tenant, "tokenizer"))

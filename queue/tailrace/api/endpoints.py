"""The table of endpoints, which the gateway and batch both serve."""

from collections.abc import Mapping
from typing import Any

from tailrace.api.anthropic.call import CountTokensCall, MessagesCall
from tailrace.api.call import Call
from tailrace.api.chat import ChatCall
from tailrace.api.classify import ClassifyCall
from tailrace.api.completions import CompletionCall
from tailrace.api.embeddings import EmbeddingCall
from tailrace.api.errors import FieldError
from tailrace.api.fields import Fields
from tailrace.api.pooling_tasks import PoolingTaskCall
from tailrace.api.rerank import RerankCall
from tailrace.api.responses.call import ResponsesCall
from tailrace.api.score import ScoreCall
from tailrace.api.transcriptions import TranscriptionCall, TranslationCall

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATH = "/v1/rerank"
SCORE_PATH = "/v1/score"
CLASSIFY_PATH = "/v1/classify"
POOLING_PATH = "/v1/pooling"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"

ENDPOINTS: dict[str, type[Call]] = {
    CHAT_PATH: ChatCall,
    COMPLETIONS_PATH: CompletionCall,
    EMBEDDINGS_PATH: EmbeddingCall,
    RERANK_PATH: RerankCall,
    SCORE_PATH: ScoreCall,
    CLASSIFY_PATH: ClassifyCall,
    POOLING_PATH: PoolingTaskCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
    COUNT_TOKENS_PATH: CountTokensCall,
    "/v1/audio/transcriptions": TranscriptionCall,
    "/v1/audio/translations": TranslationCall,
}
# A batch's rows are JSON, so it serves only these.
JSON_PATHS = [path for path, endpoint in ENDPOINTS.items() if not endpoint.takes_form]
# The clients of Jina, Cohere and vLLM call these paths.
PATH_ALIASES = {
    "/rerank": RERANK_PATH,
    "/v2/rerank": RERANK_PATH,
    "/score": SCORE_PATH,
    "/classify": CLASSIFY_PATH,
    "/pooling": POOLING_PATH,
}
PATHS_WITH_OPTIONAL_MODEL = SCORE_PATH, CLASSIFY_PATH, POOLING_PATH
# A text gets the tokenizer's special tokens, and a chat only those that its template writes.
_ADDS_SPECIAL_TOKENS = {
    CHAT_PATH: False,
    COMPLETIONS_PATH: True,
    EMBEDDINGS_PATH: True,
    CLASSIFY_PATH: True,
    POOLING_PATH: True,
}


def parse_call(
    path: str, body: Any, defaults: Mapping[str, Any] | None = None, *, has_storage: bool = False
) -> Call:
    """`path` is in `ENDPOINTS`. Of `defaults`, the endpoint uses the fields that it has and `body` lacks."""
    call = parse_fields(path, Fields(body, defaults or {}, from_form=ENDPOINTS[path].takes_form))
    if not has_storage:
        call.do_without_storage()
    return call


def parse_fields(path: str, fields: Fields) -> Call:
    call = ENDPOINTS[path](fields)
    if (adds := _ADDS_SPECIAL_TOKENS.get(path)) is not None:
        differs = fields.take("add_special_tokens", bool, adds) != adds
        if differs and not all(request.prompt_token_ids for request in call.requests):
            problem = f"may only be {str(adds).lower()} here: to choose the special tokens, send token ids"
            raise FieldError("add_special_tokens", problem, "unsupported")
    fields.refuse_the_rest()
    return call

"""Valid bodies, which between them use every field."""

import base64
import io
import wave

import numpy as np


def tensor(shape, dtype="float32"):
    return [dtype, list(shape), (np.arange(np.prod(shape)) % 2).astype(dtype).tobytes()]


def wav_file():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 4)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/b"}, "minItems": 1, "maxItems": 3}},
    "required": ["a"],
    "$defs": {"b": {"anyOf": [{"type": "integer", "minimum": 0, "multipleOf": 2}, {"enum": ["x", None]}]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": False}}]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hello"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "content": "there"},
]
RANDOM_SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.01,
    "seed": 1,
    "n": 2,
    "best_of": 3,
}
PENALTIES = {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
MASKS = {"logit_bias": {"7": 2.5}, "allowed_token_ids": [7, 8, 9], "bad_words": ["fox"], "min_tokens": 1}
STOPS = {"stop": ["ab"], "stop_token_ids": [9], "include_stop_str_in_output": True, "ignore_eos": True}
SCORES = {"logprobs": 2, "prompt_logprobs": 1, "skip_special_tokens": False}
BEAMS = {"beam_width": 2, "length_penalty": 0.5, "early_stopping": "never", "no_repeat_ngram_size": 2}
TRUNCATION = {"truncate_prompt_tokens": 3, "truncation_side": "left"}
SEQ2SEQ_REQUESTS = [
    {"prompt": "the quick fox", "sampling": TRUNCATION | {"max_tokens": 16, "max_tokens_is_default": True}},
    {"prompt_token_ids": [0, 5, 6, 7], "sampling": BEAMS | STOPS | TRUNCATION},
    {"messages": MESSAGES, "sampling": RANDOM_SAMPLING | PENALTIES | MASKS},
]
GRAMMARS = [{"json": SCHEMA}, {"regex": "[a-c]{2,5}"}, {"choice": ["a", "b"]}, {"grammar": 'start: "a"+ /b/'}]
SHORT = {"max_tokens": 3}

TEXT_REQUESTS = [
    *(
        {"prompt": "Paris is", "sampling": SHORT | more}
        for more in (RANDOM_SAMPLING, PENALTIES, MASKS, STOPS, BEAMS)
    ),
    *({"prompt": "a", "sampling": SHORT | {"structured_outputs": grammar}} for grammar in GRAMMARS),
    {"prompt_token_ids": [5, 6], "sampling": SHORT | SCORES, "output": "cumulative", "cache_salt": "mine"},
    {"prompt_token_ids": tensor([4], "int64"), "sampling": SHORT, "return_token_matrix": True},
    {"prompt_embeds": tensor([2, 64]), "sampling": SHORT, "return_hidden_states": True},
    {"prompt_embeds": ["float32", [1, 64], 1], "sampling": SHORT | {"detokenize": False}, "task": "generate"},
    {
        "messages": MESSAGES,
        "sampling": SHORT,
        "chat_template_kwargs": {"speaker": "b"},
        "tool_choice": "auto",
    },
    {"messages": MESSAGES[:1], "tools": TOOLS, "sampling": SHORT, "trace_headers": {"traceparent": "00"}},
    {"inputs": ["a b", [5, 6], tensor([2], "int64")], "pooling": {"type": "mean", "normalize": True}},
    {"inputs": [[5, 6]], "task": "embed", "pooling": {"type": "all", "dimensions": 8, "truncate": True}},
    {"query": "a", "documents": ["b", "c"], "task": "score"},
]
ENCODER_REQUESTS = [*TEXT_REQUESTS[-3:], {"inputs": [[5, 6]], "token_type_ids": [[0, 1]]}, {"prompt": "a"}]
TAGGER_REQUESTS = [
    {"inputs": ["İ 🙂 e\u0301\r\n", [5, 6]], "task": "token_classify"},
    {"prompt": "a b c d", "pooling": {"truncate_prompt_tokens": 3, "truncation_side": "left"}},
]
SPEECH_REQUESTS = [
    {"audio": wav_file(), "transcription": {"language": "de", "translate": True, "timestamps": True}},
    {"audio": {"samples": tensor([2, 200]), "sample_rate": 44100}, "prompt": "Hello", "sampling": BEAMS},
    {"audio": [tensor([300], "int16"), 8000], "prompt_token_ids": [5, 6], "sampling": RANDOM_SAMPLING},
    {"audio": tensor([300]), "sampling": STOPS},
]

RESULTS = [
    {
        "outputs": [
            {"index": 1, "offset": 2, "text_offset": 3, "text": "é", "token_ids": [5], "stop_reason": 5}
        ]
    },
    {
        "outputs": [{"finish_reason": "stop", "cumulative_logprob": -1.5}],
        "prompt_logprobs": {"start_indices": [0], "end_indices": [1], "token_ids": [5], "logprobs": [-1.0]},
        "usage": {"prompt_tokens": 1},
        "metrics": {"attempts": 1, "worker": "a"},
    },
    {"finished": True, "pooled": tensor([2, 3]), "token_matrix": ["float32", [64], 1], "labels": ["a"]},
    {"finished": True, "pooled": tensor([2, 3]), "token_offsets": tensor([2, 2], "int32")},
    {"error": {"code": "failed", "message": "a"}, "transcript": {"segments": [{"end": 1.5, "text": "a"}]}},
]

_CHAT = {"model": "m", "messages": MESSAGES}
_PACKED_REASONING = "tailrace.1.SG0u"
_ITEMS = [
    {
        "role": "user",
        "content": [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "data:,"}],
    },
    {"type": "reasoning", "id": "rs_1", "summary": [{"text": "a"}], "encrypted_content": _PACKED_REASONING},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "b"}]},
]
_FUNCTIONS = [{"type": "function", "name": "f", "description": "a", "parameters": SCHEMA, "strict": True}]
_RESPONSE = {"model": "m", "input": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]}]}
_IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": [_IMAGE_BLOCK]}}
_THOUGHT = {"type": "thinking", "thinking": "", "signature": _PACKED_REASONING}
_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}, _DOCUMENT]},
    {
        "role": "assistant",
        "content": [_THOUGHT, {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b", "is_error": True}],
    },
]
_MESSAGE = {"model": "m", "max_tokens": 5, "messages": [{"role": "assistant", "content": "a"}]}
OPENAI_CALLS = {
    "/v1/chat/completions": [
        _CHAT
        | RANDOM_SAMPLING
        | {"stream": True, "stream_options": {"include_usage": True}, "durable": True},
        _CHAT | {"tools": TOOLS, "tool_choice": TOOLS[0], "parallel_tool_calls": False, "priority": 1},
        _CHAT | {"tools": TOOLS, "tool_choice": "required", "logprobs": True, "top_logprobs": 2, "user": "a"},
        _CHAT
        | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]},
        _CHAT
        | {
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
        },
        _CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
        _CHAT
        | {"chat_template_kwargs": {"a": 1}, "continue_final_message": True, "max_completion_tokens": 2},
        {
            "model": "m",
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
            ],
            "mm_processor_kwargs": {"do_image_splitting": False},
        },
    ],
    "/v1/completions": [
        {"model": "m", "prompt": ["a", "b"], "structured_outputs": GRAMMARS[1]} | MASKS | PENALTIES,
        {"model": "m", "prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "n": 2, "cache_salt": "a"}
        | STOPS,
        {"model": "m", "prompt": "a", "use_beam_search": True, "guided_json": SCHEMA, "suffix": ""},
    ],
    "/v1/embeddings": [
        {"model": "m", "input": ["a", [5]], "dimensions": 4, "encoding_format": "base64", "normalize": True},
        {"model": "m", "input": "a", "truncate_prompt_tokens": -1, "prompt_name": "query"},
    ],
    "/v1/pooling": [
        {"model": "m", "input": ["a", [5]], "task": "token_classify", "aggregation_strategy": "max"},
        {"model": "m", "input": "a", "task": "token_embed", "use_activation": False, "dimensions": 4},
    ],
    "/v1/responses": [
        {"model": "m", "input": _ITEMS, "instructions": "a", "include": ["reasoning.encrypted_content"]},
        _RESPONSE | {"tools": _FUNCTIONS, "tool_choice": {"type": "function", "name": "f"}, "stream": True},
        _RESPONSE | {"tools": _FUNCTIONS, "tool_choice": {"type": "allowed_tools", "tools": _FUNCTIONS}},
        _RESPONSE | {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "top_logprobs": 2},
        _RESPONSE
        | {"reasoning": {"effort": "low"}, "metadata": {"a": "b"}, "max_output_tokens": 5, "top_p": 0.5},
    ],
    "/v1/messages": [
        _MESSAGE | {"messages": _TURNS, "system": [{"type": "text", "text": "a"}], "stop_sequences": ["a"]},
        _MESSAGE
        | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}},
        _MESSAGE | {"thinking": {"type": "enabled", "budget_tokens": 3}, "stream": True, "top_k": 2},
        _MESSAGE | {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
        _MESSAGE | {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
    ],
    "/v1/rerank": [{"model": "m", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}],
}

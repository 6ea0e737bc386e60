"""A small random model, requests and HTTP calls of each kind that release 0.1.0 serves, and their checks."""

import json
from contextlib import closing

import numpy as np
import redis
from transformers import AutoTokenizer

from tailrace.redis_io.keys import QueueKeys
from tests.support import stream_checker
from tests.support.checkpoints import TRAINING_TEXT, save_random_llama
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, events
from tests.support.reply_formats import FAMILIES

TOKENS, STALL_TOKENS = 48, 24
ROUNDING = 2e-3
ARGUMENTS = {"city": "Llanfairpwllgwyngyll, on the island of Anglesey"}
SCHEMA = {"type": "object", "properties": {"city": {"const": ARGUMENTS["city"]}}, "required": ["city"]}
CLOSED_SCHEMA = SCHEMA | {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CLOSED_SCHEMA}}]
THINKING = {"chat_template_kwargs": {"prefill": "<think>\n"}}
# The changelog has a step for a model that thinks before its structured output.
NO_THINKING = {"chat_template_kwargs": {"prefill": "<think></think>"}}


def save_model(folder):
    """Its template knows thinking and tools, which today's workers parse and that release's did not."""
    tokenizer = AutoTokenizer.from_pretrained(save_random_llama(folder))
    tokenizer.chat_template = FAMILIES["hermes"].template
    tokenizer.save_pretrained(folder)
    return tokenizer


def greedy(**more):
    return {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True} | more


def constrained(**constraint):
    return {"temperature": 0, "max_tokens": 200, "structured_outputs": constraint}


def requests(tokenizer):
    hermes, prompt = FAMILIES["hermes"], {"prompt": "Water leaves the mill"}
    reply = hermes.thinking % "Hm." + hermes.calls([("weather", ARGUMENTS)])
    script = tokenizer.encode(reply, add_special_tokens=False)
    embeddings = np.random.default_rng(0).standard_normal((600, 64), np.float32)
    return {
        "plain": prompt | {"sampling": greedy(logprobs=2, prompt_logprobs=1)},
        "final": prompt | {"sampling": greedy(logprobs=1, prompt_logprobs=0), "output": "final"},
        "cumulative": {"prompt": "日本語", "sampling": greedy(), "output": "cumulative"},
        "penalties": prompt | {"sampling": greedy(repetition_penalty=1.3, stop=["never said"])},
        "sampled": prompt | {"sampling": greedy(temperature=1, seed=7, logprobs=0)},
        "sampled-n": prompt | {"sampling": greedy(temperature=1, n=3)},
        "sampled-best": prompt | {"sampling": greedy(temperature=1, n=2, best_of=3)},
        "beams": prompt | {"sampling": greedy(beam_width=3, n=2, logprobs=0)},
        "regex": prompt | {"sampling": constrained(regex=r"3\.[0-9]{40}")},
        "schema": {"messages": HELLO, "sampling": constrained(json=CLOSED_SCHEMA)} | NO_THINKING,
        "thinking": {"messages": HELLO, "sampling": greedy()} | THINKING,
        "tools": {"messages": HELLO, "tools": TOOLS, "tool_choice": "auto", "script": script},
        "adapter": prompt | {"sampling": greedy(logprobs=0), "lora": "tuned"},
        "blob": {"prompt_embeds": embeddings, "sampling": greedy(), "return_token_matrix": True},
        "states": prompt | {"sampling": greedy(), "return_hidden_states": True},
        "pooling": {"inputs": ["A mill.", *(3 * text for text in TRAINING_TEXT)], "task": "embed"},
    }


def calls(model):
    """Each is a path and a body."""
    chat, prompt = greedy(model=model, messages=HELLO), greedy(model=model, prompt="naïve café 日本語")
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False} | NO_THINKING
    return {
        "chat": (CHAT, chat),
        "logprobs": (CHAT, chat | {"logprobs": True, "top_logprobs": 3, "n": 2}),
        "thinking": (CHAT, chat | THINKING),
        "auto-tools": (CHAT, chat | THINKING | {"tools": TOOLS}),
        "forced-tool": (CHAT, chat | forced | {"max_tokens": 200, "ignore_eos": False}),
        "echo": (COMPLETIONS, prompt | {"echo": True, "logprobs": 2}),
        "prompts": (COMPLETIONS, prompt | {"prompt": [[5, 6], [7, 8]], "echo": True}),
        "wide-entry": (COMPLETIONS, prompt | {"best_of": 2, "logprobs": 20, "max_tokens": 120}),
    }


def durable(body):
    return body | {"stream": True, "durable": True, "stream_options": {"include_usage": True}}


def read_stream(gateway, path, body, after=None, count=None):
    """The chunks after the event `after`. With `count`, the client leaves once it has that many."""
    chunks, headers = [], {"Last-Event-ID": after} if after else {}
    with gateway.http() as http, http.stream("POST", path, json=durable(body), headers=headers) as response:
        assert response.status_code == 200, response.read()
        with closing(events(response)) as stream:
            for _, data in stream:
                if data == "[DONE]" or len(chunks := [*chunks, json.loads(data)]) == count:
                    assert not any("error" in chunk for chunk in chunks)
                    return chunks
    raise AssertionError(f"the stream broke off after {chunks[-1:]}")


def said(replies):
    """What a stream's chunks, or a whole response, say in each choice: its thinking, text and calls."""
    texts = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        functions = [call["function"] for call in message.get("tool_calls", ())]
        pieces = [message.get("reasoning", ""), message.get("content") or ""]
        pieces += [function.get("name", "") + function["arguments"] for function in functions]
        texts[choice["index"]] = texts.get(choice["index"], "") + "".join(pieces)
    return {index: text.strip() for index, text in texts.items()}


def assert_covers(found, expected, place="result"):
    """`found` has all of `expected`, within rounding. It may have more fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert name in found, f"{place} lacks {name}"
            assert_covers(found[name], value, f"{place}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), place
        for index, value in enumerate(expected):
            assert_covers(found[index], value, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert abs(found - expected) <= ROUNDING, place
    else:
        assert found == expected, place


def assert_same_result(name, found, expected, tokenizer=None):
    """`expected` is what an undisturbed worker of that release gave. Sampled tokens may differ from it."""
    counts = {"usage": expected["usage"] | {"cached_tokens": found["usage"]["cached_tokens"]}}
    if "sampled" not in name:
        varying = "metrics", "revision"
        assert_covers(found, {key: expected[key] for key in expected if key not in varying} | counts, name)
        return
    assert_covers(found, counts, name)
    assert len(found["outputs"]) == len(expected["outputs"])
    for output in found["outputs"]:
        assert len(output["token_ids"]) == TOKENS
        assert output["text"] == tokenizer.decode(output["token_ids"], skip_special_tokens=True)


class Shards(redis.Redis):
    """Looks at the keys of some queues or shards."""

    def __init__(self, server, names):
        super().__init__("127.0.0.1", server.port, protocol=2)
        self.shards = [QueueKeys(queue=name) for name in names]

    def home_of(self, id):
        return next((keys for keys in self.shards if self.exists(keys.state(id))), None)

    def state(self, id, field):
        return (keys := self.home_of(id)) and self.hget(keys.state(id), field).decode()

    def is_half_done(self, id):
        return any(self.exists(keys.progress(id)) for keys in self.shards)

    def ids(self, family, pattern="*"):
        """The ids that have a key in a family such as `progress`."""
        prefixes = [getattr(keys, family)("") for keys in self.shards]
        return [key.decode().removeprefix(at) for at in prefixes for key in self.keys(at + pattern)]

    def entries(self, id):
        return [fields for keys in self.shards for _, fields in self.xrange(keys.results(id))]

    def check_stream(self, id, kind):
        """Raises at a gap, a repeat, an error, or anything but one last entry."""
        stream_checker.assemble([stream_checker.read_entry(fields) for fields in self.entries(id)], kind)

    def accounted_ids(self):
        return [fields[b"id"].decode() for keys in self.shards for _, fields in self.xrange(keys.usage)]

"""A reply in each family's format, and a random model that is made to write it."""

import json
import re
import shutil
from typing import NamedTuple

from transformers import AutoTokenizer

from tailrace import Request, Sampling
from tests.support.checkpoints import EOS, VOCABULARY, save_random_llama

# The value has the marks that close a call in several formats, and a character that spans tokens.
TRICKY = "é\"</tool_call> '🙂"
ARGUMENTS = {"text": TRICKY, "code": "7", "items": [1.5, True, None, {"k": "v"}]}
CALLS = [("say", ARGUMENTS), ("stop", {})]
PROPERTIES = {"text": {"type": "string"}, "code": {"type": "string"}, "items": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "stop"}},
]
HELLO = [{"role": "user", "content": "hello"}]


def deepseek(text):
    """DeepSeek's marks have full-width bars and low blocks."""
    return re.sub(r"\|[^|]*\|", lambda mark: mark[0].replace("|", "\uff5c").replace("_", "\u2581"), text)


def plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def each(arguments, pattern, show=plain, separator=""):
    return separator.join(
        pattern.format(key=key, value=show(value), is_text=str(isinstance(value, str)).lower())
        for key, value in arguments.items()
    )


def qwen_tags(name, arguments):
    parameters = each(arguments, "<parameter={key}>\n{value}\n</parameter>\n")
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def dsml(name, arguments):
    parameter = deepseek('<|DSML| parameter name="{key}" string="{is_text}">{value}</|DSML| parameter>\n')
    return (
        deepseek(f'<|DSML| invoke name="{name}">\n')
        + each(arguments, parameter)
        + deepseek("</|DSML| invoke>")
    )


def deepseek_call(middle):
    return deepseek("<|tool_call_begin|>") + middle + deepseek("<|tool_call_end|>")


class Family(NamedTuple):
    call: object
    separator: str = ""
    around: str = "%s"
    thinking: str = "<think>\n%s\n</think>\n\n"
    answer: str = "%s"

    def calls(self, calls):
        return self.around % self.separator.join(self.call(*call) for call in calls)

    @property
    def template(self):
        """Enough of a chat template to show the family's marks and one call."""
        call = json.dumps(self.calls([("NAME", {"key": "VALUE"})]), ensure_ascii=False)
        return (
            f"{{# {self.thinking} #}}"
            "{{ tools | length if tools }}{% for m in messages %}{{ m.role }}: "
            "{{ m.content }}{% for c in m.tool_calls %}"
            f"{{{{ {call}.replace('NAME', c.function.name).replace('VALUE', c.function.arguments.key) }}}}"
            "{% endfor %}</s>{% endfor %}{{ 'assistant:' ~ prefill if add_generation_prompt }}"
        )


SEP, IN_CALLS = deepseek("<|tool_sep|>"), deepseek("<|tool_calls_begin|>%s<|tool_calls_end|>")
FAMILIES = {
    "hermes": Family(lambda *call: f"<tool_call>\n{as_json(*call)}\n</tool_call>", "\n"),
    "qwen3_coder": Family(qwen_tags, "\n"),
    "llama": Family(lambda *call: as_json(*call, "parameters"), "; "),
    "mistral_nemo": Family(as_json, ", ", "[TOOL_CALLS][%s]"),
    "mistral": Family(lambda f, a: f"[TOOL_CALLS]{f}[ARGS]{json.dumps(a)}", thinking="[THINK]%s[/THINK]"),
    "deepseek_v3": Family(
        lambda f, a: deepseek_call(f"function{SEP}{f}\n```json\n{json.dumps(a)}\n```"), "\n", IN_CALLS
    ),
    "deepseek_v3.1": Family(lambda f, a: deepseek_call(f + SEP + json.dumps(a)), "", IN_CALLS),
    "deepseek_v4": Family(dsml, "\n", deepseek("<|DSML| calls>\n%s\n</|DSML| calls>")),
    "glm": Family(
        lambda f, a: (
            f"<tool_call>{f}{each(a, '<arg_key>{key}</arg_key><arg_value>{value}</arg_value>')}</tool_call>"
        )
    ),
    "gemma": Family(
        lambda f, a: f"<|tool_call>call:{f}{gemma_value(a)}<tool_call|>",
        thinking="<|channel>thought\n%s\n<channel|>",
    ),
    "olmo": Family(
        lambda f, a: f"{f}({each(a, '{key}={value}', repr, ', ')})",
        "\n",
        "<function_calls>%s</function_calls>",
    ),
    "gpt_oss": Family(
        lambda f, a: (
            f"<|channel|>commentary to=functions.{f} <|constrain|>json<|message|>{json.dumps(a)}<|call|>"
        ),
        "<|start|>assistant",
        thinking="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s",
    ),
}
MARKS = [
    *[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "[THINK]",
        "[/THINK]",
        "<arg_key>",
        "</arg_key>",
    ],
    *[
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "<|channel>",
        "<channel|>",
        "<function_calls>",
        "</function_calls>",
    ],
    *["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"],
    *deepseek(
        "<|tool_calls_begin|> <|tool_calls_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_sep|>"
    ).split(),
]


def save_speaker(folder):
    """A random model with room for the marks, whose EOS is only `</s>`."""
    save_random_llama(folder, vocab_size=VOCABULARY + len(MARKS))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    return folder


def with_family(speaker, folder, template, marks_are_tokens=True):
    """A copy of the model with a template. Its marks are special tokens, or else ordinary text."""
    shutil.copytree(speaker, folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if marks_are_tokens:
        known = [mark for mark in MARKS if mark in template.replace("\\", "")]
        tokenizer.add_tokens(known, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def wanting(script, sampling=(), **fields):
    """A chat in which the model writes the tokens `script` and then EOS, where a grammar lets it.

    A token that was forced on it uses up none of the script.
    """
    eos = EOS

    def follow_script(output, logits):
        place = 0
        for token_id in output:
            place += script[place : place + 1] == [token_id]
        logits[eos] += 500
        if place < len(script):
            logits[script[place]] += 1000
        return logits

    options = {"temperature": 0, "max_tokens": 600, "logits_processors": [follow_script]} | dict(sampling)
    return Request(**{"messages": HELLO} | fields, sampling=Sampling(**options))


def fields_of(output):
    return (
        output.reasoning,
        output.answer,
        [(call.name, json.loads(call.arguments)) for call in output.tool_calls],
    )

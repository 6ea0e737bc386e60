"""A STAND-IN for a model that writes what its prompt says. Templates, grammars and parsers are real."""

import re

from transformers import AutoTokenizer

from tailrace_engine.startup import start_core
from tailrace_engine.step_plan import StepResult
from tests.support.checkpoints import EOS
from tests.support.reply_formats import FAMILIES, save_speaker, with_family
from tests.support.stand_in import StandInRunner

SCRIPTED = "tests.support.scripted_model:scripted_core"
SCRIPTED_OPTIONS = {"core_factory": SCRIPTED, "max_model_len": 2**15, "kv_cache_tokens": 2**16}
HERMES = FAMILIES["hermes"]
_TEMPLATE = (
    "{# <think></think> #}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>{% endfor %}'
    "{{ 'assistant:' if add_generation_prompt }}"
)


def save_scripted_model(folder):
    with_family(save_speaker(folder / "speaker"), folder / "scripted", _TEMPLATE)
    return str(folder / "scripted")


def script(*replies):
    """Text for a prompt, by which the assistant's turn number N is the Nth reply."""
    return "".join(f"[[{reply.encode().hex()}]]" for reply in replies)


class _ScriptedRunner(StandInRunner):
    def __init__(self, checkpoint, config):
        super().__init__(checkpoint, config)
        self._tokenizer = AutoTokenizer.from_pretrained(config.model)

    def launch(self, plan):
        for row in plan.new_rows:
            prompt = self._tokenizer.decode(list(row.token_ids))
            replies = re.findall(r"\[\[([0-9a-f]*)\]\]", prompt)[prompt.count("assistant:") - 1 :]
            reply = bytes.fromhex(replies[0]).decode() if replies else "unscripted"
            self._rows[row.row] = iter(self._tokenizer.encode(reply, add_special_tokens=False))
        sampled = [next(self._rows[span.row], EOS) for span in plan.spans if span.samples]
        return lambda: StepResult(token_ids=sampled)


def scripted_core(checkpoint, config):
    return start_core(checkpoint, config, _ScriptedRunner(checkpoint, config))

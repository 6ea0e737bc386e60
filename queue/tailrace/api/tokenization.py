"""The bodies of vLLM's `/tokenize` and `/detokenize`."""

from tailrace.api.call import Json
from tailrace.api.chat import parse_message, take_template_kwargs
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields
from tailrace.api.image_urls import ImageUrl, find_image_urls
from tailrace.api.tools import set_tools
from tailrace.wire.messages import ReasoningEffort, Request


class TokenizeBody:
    """A chat gives the tokens that it would have as a chat completion."""

    def __init__(self, fields: Fields) -> None:
        self.model: str | None = fields.take("model", str)
        prompt, messages = fields.take("prompt", str), fields.take("messages", list[Json])
        if (prompt is None) == (messages is None):
            raise FieldError("prompt", "or messages is required, but not both")
        self.options = {
            "add_special_tokens": fields.take("add_special_tokens", bool, messages is None),
            "return_token_strs": fields.take("return_token_strs", bool, False),
        }
        self.request = Request(prompt=prompt)
        self.image_urls: list[ImageUrl] = []
        if messages is None:
            return
        if self.options["add_special_tokens"]:
            problem = "goes with prompt, since a chat's template writes its own"
            raise FieldError("add_special_tokens", problem, "unsupported")
        self.request = Request(
            messages=[parse_message(one, f"messages[{index}]") for index, one in enumerate(messages)],
            chat_template_kwargs=take_template_kwargs(fields),
            mm_processor_kwargs=fields.take("mm_processor_kwargs", Json) or None,
            reasoning_effort=fields.take("reasoning_effort", ReasoningEffort),
        )
        self.image_urls = find_image_urls(self.request.messages)
        tools, choice = fields.take("tools", list[Json], []), fields.take("tool_choice", str | Json, "auto")
        set_tools(self.request, tools, choice, True)


class DetokenizeBody:
    def __init__(self, fields: Fields) -> None:
        self.model: str | None = fields.take("model", str)
        self.token_ids: list[int] = fields.require("tokens", list[Count])

"""Take typed fields out of an OpenAI body, so that whatever is left over can be refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from tailrace.openai_format.failures import FieldError
from tailrace.safe_text import excerpt

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

# They concern billing, storage, tracing or speed, and never the output.
_HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Not served, but clients send them with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "echo": False,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "reasoning_effort": "none",
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "stream": False,
    "suffix": "",
    "verbosity": "medium",
}


class Fields:
    """Null means unset. Fields that `are_text` come from a form, so numbers are read from their text."""

    def __init__(self, body: Mapping[str, Any], *, are_text: bool = False) -> None:
        self._are_text = are_text
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            value = int(value)
        return convert(name, value, kind, strict=not self._are_text)

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise FieldError(name, "is required")
        return self.take(name, kind)

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name not in _HARMLESS and value != _NEUTRAL.get(name):
                raise FieldError(excerpt(name), "is not supported: leave it out", "unsupported")


def convert(name: str, value: Any, kind: Any, *, strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        problem = excerpt(str(error), 200).replace("`$", f"`{name}")
        raise FieldError(name, f"is not valid: {problem}") from None

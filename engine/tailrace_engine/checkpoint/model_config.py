"""What any model's config.json says about its head, and about whose code defines it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import LANGUAGE_MODELS, read_json

Count = Annotated[int, msgspec.Meta(ge=1)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
Epsilon = Annotated[float, msgspec.Meta(ge=0)]
Settings = dict[str, Any]

_CLASSIFIER_TENSORS = {
    "ForSequenceClassification": {"score.weight"},
    "ForTokenClassification": {"score.weight", "score.bias", "classifier.weight", "classifier.bias"},
}


def read_settings(folder: Path) -> Settings:
    if settings := read_json(folder / "config.json", dict):
        return settings
    raise TailraceError(f"{folder / 'config.json'} is missing or empty")


def read_head(settings: Settings) -> Literal["language", "classifier"] | None:
    """What the checkpoint puts on top of its final hidden states."""
    match settings.get("architectures") or ["ForCausalLM"]:
        case [str(name), *_] if name.endswith(LANGUAGE_MODELS):
            return "language"
        case [str(name), *_] if name.endswith(tuple(_CLASSIFIER_TENSORS)):
            return "classifier"
        case [str(name), *_] if name.endswith("Model"):
            return None
        case other:
            raise TailraceError(
                f"architectures in config.json is {other!r}, and only a language model, a base model or "
                "a sequence or token classifier is supported"
            )


def classifier_tensors(settings: Settings) -> set[str]:
    """The names that a decoder's classifier may have. The pooler reads them, not the model."""
    name = str((settings.get("architectures") or [""])[0])
    return next((names for ending, names in _CLASSIFIER_TENSORS.items() if name.endswith(ending)), set())


def runs_own_code(settings: Settings, trusted: bool) -> bool:
    """Whether the checkpoint's Python files define the model to run.

    An untrusted class that only those files have is refused, since `model_type` then names only its parent.
    """
    if not isinstance(classes := settings.get("auto_map"), dict):
        return False
    auto = "AutoModelForCausalLM" if read_head(settings) == "language" else "AutoModel"
    if trusted and auto in classes:
        return True
    import transformers

    name = (settings.get("architectures") or [""])[0]
    is_its_own = any(str(path).endswith(f".{name}") for path in classes.values())
    if is_its_own and name.lower() not in map(str.lower, dir(transformers)):
        advice = "pass --trust-remote-code to run that" if auto in classes else f"its auto_map has no {auto}"
        raise TailraceError(f"the model is a {name!r}, which needs Python code from the checkpoint; {advice}")
    return False

"""Tells an EAGLE-3 head from a draft model, and finds its files, among which there is no tokenizer."""

from pathlib import Path

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint, download, read_json
from tailrace_engine.checkpoint.revision import folder_revision

PICKLED_WEIGHTS = "pytorch_model.bin"
_SAFE_FILES = ["*.json", "model*.safetensors"]


def resolve_eagle3(name: str, revision: str | None) -> Checkpoint | None:
    """None unless `name` is an EAGLE-3 head. `resolve` then loads it, or says what is wrong with it."""
    folder = Path(name).expanduser()
    is_local = folder.exists() or name.startswith((".", "/", "~"))
    if is_local and (revision is not None or not folder.is_dir()):
        return None
    if not is_local:
        folder = download(name, revision, "config.json", ["config.json"])
    if not _is_eagle3(folder):
        return None
    for patterns in _SAFE_FILES, [PICKLED_WEIGHTS]:
        if not is_local and not has_safetensors(folder):
            download(name, folder.name, "config.json", patterns)
    if not (has_safetensors(folder) or (folder / PICKLED_WEIGHTS).is_file()):
        raise TailraceError(f"the EAGLE-3 head {name!r} has no model.safetensors or {PICKLED_WEIGHTS}")
    if not is_local:
        return Checkpoint(name, folder.name, str(folder))
    files = sorted(path for pattern in (*_SAFE_FILES, PICKLED_WEIGHTS) for path in folder.glob(pattern))
    return Checkpoint(folder.resolve().name, folder_revision(folder, files, files), str(folder))


def has_safetensors(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def _is_eagle3(folder: Path) -> bool:
    """The first heads call themselves `LlamaForCausalLM`, and only their draft vocabulary gives them away."""
    settings = read_json(folder / "config.json", dict)
    if (kind := settings.get("speculators_model_type", "eagle3")) != "eagle3":
        raise TailraceError(f"its speculators_model_type is {kind!r}, and only 'eagle3' is supported")
    is_named = "eagle3" in str(settings.get("architectures")).lower()
    return is_named or not settings.keys().isdisjoint(["speculators_model_type", "draft_vocab_size"])

"""Finds a model's files, on the hub or in a folder."""

import glob
import json
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.revision import folder_revision

T = TypeVar("T")

SPEECH_MODEL_TYPE = "whisper"
_SEQ2SEQ_MODEL_TYPES = ("bart", "t5", "mt5")
_ENCODER_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")

_WANTED_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
_WANTED_FILES += ["[0-9]_*/config.json", "[0-9]_*/model.safetensors"]  # sentence-transformers' modules
_VOCABULARY_FILES = ["vocab.txt", "*.model", "*.tiktoken"]  # A tokenizer.json takes their place.
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# A checkpoint may lack any of these, so one that was merely not downloaded would change its output unnoticed.
POOLING_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
VIDEO_PROCESSOR_FILE = "video_preprocessor_config.json"
_OPTIONAL_FILES: tuple[str, ...] = ("tokenizer_config.json", "generation_config.json", *POOLING_FILES)
_OPTIONAL_FILES += (*PROCESSOR_FILES, VIDEO_PROCESSOR_FILE)


class Checkpoint(msgspec.Struct, frozen=True):
    """`revision` is the hub's commit, or a digest of a local folder's files."""

    name: str
    revision: str
    folder: str
    trusted: bool = False  # whether its Python files may be run
    unconfirmed: tuple[str, ...] = ()  # Optional files that are not cached, and that the hub may have.

    @property
    def model_type(self) -> Any:
        return self.read_json("config.json").get("model_type")

    @property
    def is_speech_model(self) -> bool:
        return bool(self.model_type == SPEECH_MODEL_TYPE)

    @property
    def is_seq2seq(self) -> bool:
        """Whether an encoder reads the prompt. A checkpoint may also hold BART's decoder by itself."""
        return self.model_type in _SEQ2SEQ_MODEL_TYPES and not self.architecture.endswith("ForCausalLM")

    @property
    def is_encoder(self) -> bool:
        return self.model_type in _ENCODER_MODEL_TYPES

    @property
    def architecture(self) -> str:
        match self.read_json("config.json").get("architectures"):
            case [str(name), *_]:
                return name
        return ""

    @property
    def is_language_model(self) -> bool:
        return self.architecture.endswith(LANGUAGE_MODELS)

    def confirm(self, *file_names: str) -> None:
        """Refuse to go on unless each file is either here or known not to exist."""
        if unknown := [name for name in file_names if name in self.unconfirmed]:
            raise TailraceError(
                f"cannot confirm whether {self.name!r} has {', '.join(unknown)}, on which its output "
                "depends: the cached copy is partial, and the hub is out of reach. Start once with access to "
                f"the hub and without HF_HUB_OFFLINE, or run `hf download {self.name}`"
            )

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Read one of the checkpoint's JSON objects. A file that does not exist gives an empty one."""
        return read_json(Path(self.folder, file_name), dict)

    def read_json_list(self, file_name: str) -> list[Any]:
        return read_json(Path(self.folder, file_name), list)


def read_json(path: Path, kind: type[T]) -> T:
    """`kind` is `dict` or `list`. A file that does not exist gives an empty one."""
    if not path.exists():
        return kind()
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise TailraceError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, kind):
        name = "object" if kind is dict else "array"
        raise TailraceError(f"cannot read {path}: it does not hold a JSON {name}")
    return settings


def resolve(model: str, revision: str | None = None, trusted: bool = False) -> Checkpoint:
    wanted = [*_WANTED_FILES, "*.py"] if trusted else _WANTED_FILES
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise TailraceError(f"--revision applies to hub models, and {model!r} is a local folder")
        folder = path.resolve()
        files = _matching(folder, [*wanted, *_further_files(folder, trusted)])
        revision = folder_revision(folder, _matching(folder, wanted), files)
        checkpoint = Checkpoint(folder.name, revision, str(folder), trusted)
    elif model.startswith((".", "/", "~")) or path.exists():
        raise TailraceError(f"model {model!r} is not a folder; give a checkpoint's folder or a hub name")
    else:
        folder = download(model, revision, "config.json", wanted)
        if further := _further_files(folder, trusted):
            download(model, folder.name, "config.json", [*wanted, *further])
        checkpoint = Checkpoint(model, folder.name, str(folder), trusted, _unconfirmed(model, folder.name))
    for pattern in ("config.json", "*.safetensors"):
        if not any(Path(checkpoint.folder).glob(pattern)):
            raise TailraceError(f"model {model!r} has no {pattern}; use a checkpoint saved by transformers")
    checkpoint.confirm("tokenizer_config.json")
    if checkpoint.is_language_model:
        checkpoint.confirm("generation_config.json")
    return checkpoint


def download(model: str, revision: str | None, config: str, patterns: list[str]) -> Path:
    """Fetch the file `config`, then the matching files of its commit, into a folder named by that commit."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    commit = None
    try:
        # Given a branch, snapshot_download asks the API, where a mirror may name a commit that it lacks.
        commit = Path(hf_hub_download(model, config, revision=revision)).parent.name
        return Path(snapshot_download(model, revision=commit, allow_patterns=patterns))
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and the OS's.
        if commit is None and isinstance(error, RemoteEntryNotFoundError):
            raise TailraceError(f"{model!r} on the hub has no {config}") from error
        reason = str(error).strip().partition("\n")[0][:200]
        raise TailraceError(
            f"cannot get model {model!r} from the hub, and there is no such folder; check the name, and set "
            f"HF_TOKEN if it is gated ({type(error).__name__}: {reason})"
        ) from error


def _further_files(folder: Path, trusted: bool) -> list[str]:
    """Patterns of the files that a checkpoint needs besides the usual ones, going by those in `folder`."""
    shards = read_json(folder / "model.safetensors.index.json", dict).get("weight_map")
    names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    for module in read_json(folder / "modules.json", list):
        if isinstance(module, dict) and module.get("path"):
            names |= {f"{module['path']}/{name}" for name in ("config.json", "model.safetensors")}
    paths = [PurePosixPath(name) for name in sorted(names)]
    patterns = [glob.escape(str(p)) for p in paths if p.parts and not (p.is_absolute() or ".." in p.parts)]
    if trusted or not (folder / "tokenizer.json").exists():  # A checkpoint's own code may read any of them.
        patterns += _VOCABULARY_FILES
    if (folder / "additional_chat_templates").is_dir():
        patterns.append("additional_chat_templates/*.jinja")
    return patterns


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})


def _unconfirmed(model: str, commit: str) -> tuple[str, ...]:
    """The optional files that may be missing. Offline, a download gives only what is already cached."""
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        get_cached_repo_tree(model, revision=commit)
    except CachedRepoTreeNotFoundError:
        # The cache also records the files that were asked for and do not exist.
        return tuple(n for n in _OPTIONAL_FILES if try_to_load_from_cache(model, n, revision=commit) is None)
    return ()

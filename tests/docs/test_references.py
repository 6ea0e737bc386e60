"""The links, paths and flags that the docs name exist, and so do the pages that the code names."""

import os
import re
from pathlib import Path

import pytest

from tailrace.cli import build_app
from tailrace_engine.checkpoint.files import _ENCODER_MODEL_TYPES, SPEECH_MODEL_TYPE
from tailrace_engine.checkpoint.vision.families import FAMILIES
from tailrace_engine.models.registry import DECODERS, SEQ2SEQ
from tests.docs.pages import CODE_READMES, PAGES
from tests.support.workers import REPOSITORY

SOURCE_FOLDERS = (
    "benchmarks",
    "deploy",
    "engine",
    "examples",
    "kernels",
    "queue",
    "scripts",
    "tests",
    "worker",
)
SOURCE_PATH = re.compile(rf"(?<![\w/.$-])(?:{'|'.join(SOURCE_FOLDERS)}|docs)/[\w./-]*\w")
SOURCE_NAME = re.compile(r"[\w/]+\.(?:py|lua)")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")

ALL_PAGES = PAGES | CODE_READMES
each_page = pytest.mark.parametrize("page", ALL_PAGES.values(), ids=ALL_PAGES)


@pytest.fixture(scope="module")
def sources():
    """The text of each source file, by its path in the repository."""
    paths = [REPOSITORY / name for name in ("compose.yaml", "Dockerfile", "pyproject.toml")]
    for top in SOURCE_FOLDERS:
        for folder, folders, names in os.walk(REPOSITORY / top):
            folders[:] = set(folders) - {"__pycache__", "node_modules"}
            paths += [Path(folder, name) for name in names]
    return {path.relative_to(REPOSITORY).as_posix(): path.read_text(errors="replace") for path in paths}


@pytest.fixture(scope="module")
def flags(sources):
    """Those of every `tailrace` command, and those that the scripts spell out."""

    def of(app):
        names = {name for argument in app.assemble_argument_collection() for name in argument.names}
        return names.union(*(of(app[name]) for name in app if not name.startswith("-")))

    app = build_app()
    tools = [text for path, text in sources.items() if path.startswith("scripts/")]
    commands = [of(app[name]) for name in app if not name.startswith("-")]
    return {"--help", "--version"}.union(*commands, *map(FLAG.findall, tools))


def resolves(origin, link):
    file, _, anchor = link.partition("#")
    target = (origin.parent / file).resolve() if file else origin
    page = next((page for page in ALL_PAGES.values() if page.path == target), None)
    return target.exists() and (not anchor or (page is not None and anchor in page.anchors))


@each_page
def test_links_and_their_anchors_resolve(page):
    local = [link for link in page.links if not link.startswith("https://")]
    assert [link for link in local if not resolves(page.path, link)] == []


@each_page
def test_named_paths_and_modules_exist(page, sources):
    code = "\n".join([*page.code_spans, *(block.code for block in page.blocks)])
    missing = [path for path in SOURCE_PATH.findall(code) if not (REPOSITORY / path).exists()]
    for name in filter(SOURCE_NAME.fullmatch, page.code_spans):
        if not any(f"/{path}".endswith(f"/{name}") for path in sources):
            missing.append(name)
    for module in re.findall(r"-m (benchmarks[\w.]*)", code):
        if not {f"{module.replace('.', '/')}{end}" for end in (".py", "/__main__.py")} & sources.keys():
            missing.append(module)
    assert missing == []


@each_page
def test_flags_and_commands_in_prose_exist(page, flags):
    ours = [span for span in page.code_spans if span.startswith(("--", "tailrace "))]
    # The lone flags of these pages are those of benchmarks and of other servers.
    if page.gives_figures or page == CODE_READMES["benchmarks/README.md"]:
        ours = [span for span in ours if span.startswith("tailrace ")]
    assert {flag for span in ours for flag in FLAG.findall(span)} - flags == set()
    commands = {span.split()[1] for span in ours if re.match("tailrace [a-z]", span)}
    assert commands - set(build_app()) == set()


def test_the_pages_that_the_code_names_exist(sources):
    named = [
        (path, link)
        for path, text in sources.items()
        for link in re.findall(r"docs/[\w-]+\.md#?[\w-]*", text)
    ]
    assert named
    assert [(path, link) for path, link in named if not resolves(PAGES["README.md"].path, link)] == []


def test_the_readme_lists_every_page():
    table = PAGES["README.md"].prose.partition("## Documentation")[2]
    assert set(re.findall(r"\((?:docs/)?([\w-]+\.md)\)", table)) == PAGES.keys() - {"README.md"}


def test_the_table_of_models_has_each_family_on_our_layers_and_says_which_read_images():
    rows = re.findall(r"^\| [^|]+ \| ([^|]+) \| ([^|]+) \| Tailrace \|", PAGES["models.md"].prose, re.M)
    listed = {name: does for names, does in rows for name in re.findall(r"`(.+?)`", names)}
    assert listed.keys() == {*DECODERS, *SEQ2SEQ, *FAMILIES, *_ENCODER_MODEL_TYPES, SPEECH_MODEL_TYPE}
    reading = {name for name, does in listed.items() if "images" in does and not name.endswith("_text")}
    assert reading == FAMILIES.keys()


@each_page
def test_no_merge_conflict_is_left(page):
    assert re.findall(r"^[<>]{7} .*", page.path.read_text(encoding="utf-8"), re.MULTILINE) == []

"""The blocks in the docs of release 0.1.0 run against this checkout. scripts/check-upgrade runs this file."""

import ast
import os
import re
import secrets
from pathlib import Path

import pytest
from PIL import Image

from tailrace.cli import build_app
from tests.docs.pages import Page
from tests.docs.reader import Reader, server_lines
from tests.docs.shell import tailrace_commands
from tests.support.audio import ENGLISH, as_file
from tests.support.checkpoints import save_random_adapter
from tests.support.redis import RedisServer
from tests.support.workers import REPOSITORY

RELEASE = Path(os.environ["TAILRACE_TEST_RELEASE"])
PAGES = {path.name: Page(path) for path in [RELEASE / "README.md", *sorted(RELEASE.glob("docs/*.md"))]}
# The patterns that each page printed, by that release's own test.
PRINTS = ast.literal_eval(
    re.search(r"^PRINTS = (.*?^})", (RELEASE / "tests/docs/test_snippets.py").read_text(), re.M | re.S)[1]
)


@pytest.fixture(scope="module")
def reader(real_model, tmp_path_factory):
    """The examples are that release's, with the Node packages that scripts/setup has installed here."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "signing.key").touch(0o600)
    (folder / "signing.key").write_text(secrets.token_hex(32))
    (folder / "examples").symlink_to(RELEASE / "examples")
    if not (packages := RELEASE / "examples/node/node_modules").is_symlink():
        packages.symlink_to(REPOSITORY / "examples/node/node_modules")
    (folder / "talk.flac").write_bytes(as_file(ENGLISH, format="FLAC"))
    Image.new("RGB", (640, 480), "red").save(folder / "photo.jpg")
    save_random_adapter(real_model, folder / "adapters/sql", target_modules=["v_proj"])
    with RedisServer() as redis, Reader(redis.url, folder) as reader:
        reader.share(server_lines(PAGES["README.md"]) + server_lines(PAGES["gateway.md"]))
        yield reader


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(b.is_run for b in page.blocks)])
def test_the_blocks_of_a_page_run(reader, name):
    if name in ("gateway.md", "models.md"):
        reader.share(server_lines(PAGES["models.md"]))
    rest = reader.follow(PAGES[name])
    print(rest)
    for pattern in PRINTS.get(name, []):
        match = re.search(pattern, rest, re.MULTILINE)
        assert match, f"{name} did not print {pattern}"
        rest = rest[match.end() :]


def test_the_command_line_accepts_the_commands_that_are_not_run():
    blocks = [block for page in PAGES.values() for block in page.blocks if block.language == "sh"]
    commands = [command for block in blocks if not block.is_run for command in tailrace_commands(block.code)]
    assert commands
    for arguments in commands:
        command, _, _ = build_app().parse_args(arguments, print_error=False, exit_on_error=False)
        assert command.__module__.startswith("tailrace"), f"{arguments} names no command"

"""Each page's Python and shell blocks run as they are written, against real workers with real weights."""

import re
import secrets

import pytest
from PIL import Image

from tests.docs.pages import PAGES, Page
from tests.docs.reader import Reader, server_lines
from tests.support.audio import ENGLISH, as_file
from tests.support.checkpoints import save_random_adapter
from tests.support.redis import RedisServer
from tests.support.workers import REPOSITORY

# Patterns that a page's blocks print, in this order. None depends on which tokens are sampled.
PRINTS = {
    "adapters.md": ["sql"],
    "agents.md": [r"^items: 3$", r"^last: response\.(completed|incomplete)$", r"^tokens: \d+$"],
    "architecture.md": [r"(.{10,})\n\1"],
    "batch.md": [
        r'^"id","title","Body Text","answer",',
        r'^"sky",',
        r'^"sea",',
        r"^sky .*\nsea ",
        r"^\[384, 384\]$",
        r'^"id",.*"is_question","answer",',
    ],
    "batch-api.md": [r"^completed 2$", r"^sky ", r"^sea "],
    "chat.md": [r"^weather \{'city': '(Oslo|Rome)'\}$"],
    "client.md": [r" (length|stop) \d+$", r"\(64, 8\)$", r'"finished":true'],
    "embeddings.md": [
        r"^\(2, 384\) \(128,\) Paris is in France\.$",
        r"^PER Angela Merkel 0 13 ",
        r'"embedding":\[',
        r'"results":\[\{"index":1,',
    ],
    "gateway.md": [r'"token_strs": ?\['],
    "generation.md": [r"^Paris$", "capital", r"^\[\(.*, 1\)"],
    "guide-agent.md": [r"^same as an undisturbed turn: True$"],
    "guide-moving.md": [r"^choice: Paris$", r'"custom_id": ?"one"'],
    "guide-table.md": [r'^"product","review","mood",', r"^5 +Chair +(un)?happy ", r"^6 rows, 0 errors$"],
    "monitoring.md": [r"^tailrace_queue_waiting_requests\{"],
    "operations.md": ["free_kv_blocks", "step_seconds"],
    "protocol.md": [r'"outputs":', r"\[1 x \d tensor: ", r'"free_kv_blocks":'],
    "scaling.md": [r"acme\D+3"],
    "speech.md": [r"^en .*station", r"00:00:00,000 --> ", "station"],
}


@pytest.fixture(scope="module")
def reader(real_model, tmp_path_factory):
    """Its folder has the files that the pages suppose a reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "signing.key").touch(0o600)
    (folder / "signing.key").write_text(secrets.token_hex(32))
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    (folder / "talk.flac").write_bytes(as_file(ENGLISH, format="FLAC"))
    Image.new("RGB", (640, 480), "red").save(folder / "photo.jpg")
    save_random_adapter(real_model, folder / "adapters/sql", target_modules=["v_proj"])
    with RedisServer() as redis, Reader(redis.url, folder) as reader:
        reader.share(server_lines(PAGES["README.md"]) + server_lines(PAGES["gateway.md"]))
        yield reader


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(b.is_run for b in page.blocks)])
def test_the_blocks_of_a_page_run(reader, name):
    printed = reader.follow(PAGES[name])
    print(printed)
    position = 0
    for pattern in PRINTS.get(name, []):
        match = re.compile(pattern, re.MULTILINE).search(printed, position)
        assert match, f"{name} did not print {pattern}"
        position = match.end()


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "print(client)"),
        ("sh", "tailrace status --colour | cat\ntrue"),
        ("sh", "redis-cli XADD 'tailrace:{default}:requests'"),
        ("sh", "curl http://127.0.0.1:8000/v1/nothing"),
        ("sh", "tailrace gateway --colour"),
    ],
)
def test_a_broken_block_fails_its_page(reader, tmp_path, language, code):
    (path := tmp_path / "broken.md").write_text(f"# Broken\n\n```{language}\n{code}\n```\n")
    with pytest.raises(AssertionError, match=r"broken\.md:3|--colour"):
        reader.follow(Page(path))

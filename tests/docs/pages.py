"""The README, the changelog and the pages of docs/, read into code blocks, prose and headings.

Every fence names its language. `python` and `sh` blocks are run, unless the line above the fence is
`<!-- not run: REASON -->`. Those of the performance pages are benchmarks, and are never run.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.support.workers import REPOSITORY

_BLOCK = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>.+) -->\n)?"
    r"(?P<indent> *)```(?P<language>.*)\n(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)
_CODE_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    excuse: str | None

    @property
    def is_run(self):
        return self.language in ("python", "sh") and self.excuse is None


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def name(self):
        return self.path.name

    @property
    def gives_figures(self):
        return self.name.startswith("performance")

    @cached_property
    def text(self):
        return self.path.read_text()

    @cached_property
    def blocks(self):
        return [self._block(match) for match in _BLOCK.finditer(self.text)]

    @cached_property
    def prose(self):
        return _BLOCK.sub("", self.text)

    @property
    def code_spans(self):
        return [" ".join(span.split()) for span in _CODE_SPAN.findall(self.prose)]

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", _CODE_SPAN.sub("", self.prose))

    @cached_property
    def anchors(self):
        """As GitHub derives them from the headings."""
        headings = re.findall(r"^#+ (.+)$", self.prose, re.MULTILINE)
        counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
        return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}

    def _block(self, match):
        line = self.text.count("\n", 0, match.start("language")) + 1
        code = re.sub(f"^{match['indent']}", "", match["code"], flags=re.MULTILINE)
        excuse = "a benchmark" if self.gives_figures else match["excuse"]
        return Block(f"{self.name}:{line}", match["language"], code, excuse)


PAGES = {
    path.name: Page(path) for pattern in ("*.md", "docs/*.md") for path in sorted(REPOSITORY.glob(pattern))
}
# These are beside the code, for maintainers. Their references are checked, and their blocks are not run.
CODE_READMES = {
    f"{folder}/README.md": Page(REPOSITORY / folder / "README.md")
    for folder in ("benchmarks", "benchmarks/gpu_check", "deploy", "engine", "kernels", "queue", "tests")
}

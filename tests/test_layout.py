"""Tests share code through `tests/support`, so that any test file can be read, moved or deleted alone."""

import ast
from pathlib import Path

from tests.support.workers import REPOSITORY


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(file, module):
    """Of the test code, a file may import `tests/support` and the helpers under its own top folder."""
    parts = tuple(module.split("."))
    if parts[0] not in ("tests", "benchmarks"):
        return True
    if any(part == "conftest" or part.startswith("test_") for part in parts):
        return False
    return parts[:2] in (("tests", "support"), file.parts[:2]) or parts[0] == file.parts[0] == "benchmarks"


def test_no_test_imports_another_test_a_conftest_or_a_benchmark():
    files = [*REPOSITORY.glob("tests/**/*.py"), *REPOSITORY.glob("benchmarks/**/*.py")]
    imports = [(file.relative_to(REPOSITORY), module) for file in files for module in imported_modules(file)]
    assert (Path("tests/test_layout.py"), "tests.support.workers.REPOSITORY") in imports
    assert [f"{file}: {module}" for file, module in imports if not may_import(file, module)] == []

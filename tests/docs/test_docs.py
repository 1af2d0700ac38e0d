import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?<!-->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCRIPT = re.compile(r"^<!-- runs on ([^\n]+) -->\n```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCRIPTS = [(page, script) for page in PAGES for script in SCRIPT.finditer(page.read_text())]
BACKEND = os.environ.get("XACCEL_SIMULATE") or os.environ.get("XACCEL_BACKEND", "torch-cpu")


def name(page):
    return page.name


def code(text, start, end):
    """Padded, so that an error shows the page's line."""
    return "\n" * text.count("\n", 0, start) + text[start:end]


@pytest.mark.skipif(BACKEND != "torch-cpu", reason="only for torch-cpu")
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile(code(text, *block.span(1)), str(page), "exec"), namespace)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(code(script.string, *script.span(2)), id=page.name)
        for page, script in SCRIPTS
        if BACKEND.partition(":")[0] in script[1].split()
    ],
)
def test_a_script_runs_on_the_backends_that_it_names(source, tmp_path):
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=600)


def test_no_block_escapes_through_a_mistyped_marker():
    texts = [page.read_text() for page in PAGES]
    found = sum(len(BLOCK.findall(text)) for text in texts) + len(SCRIPTS)
    assert found == sum(text.count("```python") for text in texts)
    named = {backend for _, script in SCRIPTS for backend in script[1].split()}
    assert named <= {"torch-cpu", "torch-cuda", "torch-npu", "tf-cpu", "tf-npu"}


def test_the_readme_links_to_every_page_and_to_nothing_that_is_missing():
    links = set(re.findall(r"\]\(([\w./-]+)\)", PAGES[0].read_text()))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} - links == {"docs/index.md"}


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    homes = [ROOT, ROOT / "xaccel", ROOT / "plugins", ROOT / "plugins/xaccel_torch"]
    assert len(paths) > 40
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []

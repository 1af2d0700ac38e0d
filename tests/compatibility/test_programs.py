"""Runs the programs of each release's docs and examples on today's code.

A program that today's docs or examples still hold, byte for byte, is left to the tests of those.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RELEASES = sorted(folder.parent for folder in HERE.glob("fixtures/*/docs"))
BACKEND = os.environ.get("XACCEL_SIMULATE") or os.environ.get("XACCEL_BACKEND", "torch-cpu")
BLOCK = re.compile(
    r"^(?:<!-- runs on ([^\n]+) -->\n)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE
)
# A short run of each example. A word in braces is a file, which the function `argument` makes.
ARGUMENTS = {
    "digits": "",
    "dlrm": "--rows 2000 --batch-size 256 --epochs 1",
    "finetune_gpt2": "{text} --model {gpt2} --length 16 --batch-size 5 --accumulate 2 --out out",
    "finetune_sharded": "{text} --model {gpt2} --length 16 --batch-size 7 --recompute --out out",
    "gan": "--epochs 1 --picture digits.png",
    "one_script": "--model conv",
    "own_loop": "--epochs 1 --checkpoint out",
    "pronounce": "{dictionary} --width 32 --depth 1 --epochs 1 --batch-size 499",
    "segment": "--scenes 22 --stages 1 1 --batch-size 7",
}

_shared = runpy.run_path(str(ROOT / "tests" / "examples" / "conftest.py"))
backend, dictionary, offline, text, tiny_gpt2 = (
    _shared[name] for name in ("backend", "dictionary", "offline", "text", "tiny_gpt2")
)


def doc_programs(root, backend):
    """Each program for `backend`, by name: a marked block alone, and a page's others together."""
    found = {}
    for page in [*root.glob("README.md"), *sorted(root.glob("docs/*.md"))]:
        for number, (backends, source) in enumerate(BLOCK.findall(page.read_text()), 1):
            if backend.partition(":")[0] in backends.split():
                found[f"{page.name}-{number}"] = source
            elif not backends and backend == "torch-cpu":
                found[page.name] = found.get(page.name, "") + source
    return found


def examples(root, backend):
    pattern = {"torch-cpu": "*.py", "tf-cpu": "one_script.py"}.get(backend)
    paths = sorted((root / "examples").glob(pattern)) if pattern else []
    return {path.stem: path.read_text() for path in paths}


def changed(programs, release, today=ROOT, backend=BACKEND):
    """Those of the release's `programs` that today's tree no longer has."""
    kept = programs(today, backend).values()
    return {name: code for name, code in programs(release, backend).items() if code not in kept}


def cases(programs):
    return [
        pytest.param(name, source, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, source in changed(programs, release).items()
    ]


def run(source, folder, arguments=()):
    (folder / "program.py").write_text(source)
    command = [sys.executable, "program.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def argument(word, request):
    if word == "{gpt2}":
        return request.getfixturevalue("tiny_gpt2")(0.0)
    return request.getfixturevalue(word[1:-1]) if word.startswith("{") else word


@pytest.mark.parametrize(("name", "source"), cases(doc_programs))
def test_a_released_docs_program_runs(name, source, tmp_path):
    run(source, tmp_path)


@pytest.mark.parametrize(("name", "source"), cases(examples))
def test_a_released_example_runs(name, source, tmp_path, request):
    printed = run(source, tmp_path, [argument(word, request) for word in ARGUMENTS[name].split()])
    assert re.search(r"\d\.\d", printed)
    assert not re.search(r"\b(nan|inf)\b", printed)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_block_and_example_has_a_way_to_run(release):
    pages = "".join(page.read_text() for page in release.glob("**/*.md"))
    backends = ("torch-cpu", "torch-cuda", "torch-npu", "tf-cpu", "tf-npu")
    programs = "".join(code for each in backends for code in doc_programs(release, each).values())
    blocks = [source for _, source in BLOCK.findall(pages)]
    assert len(blocks) == pages.count("```python") > 0
    assert [block for block in blocks if block not in programs] == []
    assert set() < set(examples(release, "torch-cpu")) <= set(ARGUMENTS)


def test_only_a_program_that_has_changed_or_gone_is_chosen(tmp_path):
    release = RELEASES[0]
    for folder in ("docs", "examples"):
        shutil.copytree(release / folder, tmp_path / folder)
    shutil.copy(release / "README.md", tmp_path)

    def chosen(backend):
        return [n for p in (doc_programs, examples) for n in changed(p, release, tmp_path, backend)]

    assert chosen("torch-cpu") == chosen("tf-cpu") == []
    for path, old, new in [
        ("docs/data.md", "global_batch_size=8", "rows=8"),
        ("docs/keras.md", "runs on torch-cpu tf-cpu", "runs on torch-cpu"),
        ("examples/gan.py", "xaccel.Phase", "xaccel.Turn"),
    ]:
        (tmp_path / path).write_text((release / path).read_text().replace(old, new))
    (tmp_path / "docs/logging.md").unlink()
    assert chosen("torch-cpu") == ["data.md", "logging.md", "gan"]
    assert chosen("tf-cpu") == ["keras.md-1"]


@pytest.mark.skipif(BACKEND != "torch-cpu", reason="once is enough")
def test_a_released_program_runs_and_fails_once_a_name_in_it_has_gone(tmp_path):
    source = doc_programs(RELEASES[0], BACKEND)["data.md"]
    assert run(f"{source}print(len(sampler) > 0)", tmp_path) == "True\n"
    with pytest.raises(AssertionError, match="has no attribute 'get_backend'"):
        run(f"import xaccel\ndel xaccel.get_backend\n{source}", tmp_path)

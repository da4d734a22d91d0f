"""The code in the README and the manual runs, or stands in the file that it quotes."""

import re
from pathlib import Path

import pytest
import torch

from tileops_core import selection

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MARKS = {
    "python": {None, "gpu", "from", "file", "not run"},
    "toml": {None, "from", "file"},
    "text": {None, "prints"},
    "sh": {None},
    "json": {None},
}


def pages_with(pattern):
    pages = [page for page in PAGES if re.search(pattern, page.read_text(), re.MULTILINE)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def run(page, blocks, monkeypatch, tmp_path, capsys):
    def run_marked(*marks):
        monkeypatch.setattr(selection, "_process", ("auto", None))
        monkeypatch.chdir(tmp_path)
        torch.manual_seed(0)
        namespace, printed = {"__name__": "__main__"}, None
        for block in blocks:
            if block.mark == "prints" and printed is not None:
                block.assert_printed(printed)
            printed = None
            if block.language == "python" and block.mark in marks:
                # The blank lines give a traceback the page's own line numbers.
                exec(compile("\n" * block.line + block.text, page, "exec"), namespace)
                printed = capsys.readouterr().out

    return run_marked


@pages_with("```|~~~")
def test_no_block_escapes_the_tests(page, blocks):
    guide = page.name in ("adding-a-backend.md", "tutorial.md")
    for before, block in zip([None, *blocks], blocks, strict=False):
        assert block.mark in MARKS.get(block.language, ()), f"line {block.line}"
        assert block.mark != "file" or guide, f"line {block.line}"
        assert block.mark != "not run" or block.detail, f"line {block.line} gives no reason"
        if block.mark == "prints" and not guide:
            assert before.language == "python" and before.mark in (None, "gpu"), block.line


@pytest.mark.slow
@pages_with("(?<!-->\n)^```python")
def test_examples(page, run, missing_toolchain, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    try:
        run(None)
    except OSError as error:
        if "from_pretrained" not in page.read_text():
            raise
        missing_toolchain(f"a model could not be downloaded: {error}")


@pytest.mark.gpu
@pages_with("^<!-- gpu")
def test_gpu_examples(run):
    run(None, "gpu")


@pages_with("^<!-- not run")
def test_examples_that_cannot_run_here(page, blocks):
    unrun = [block for block in blocks if block.mark == "not run"]
    for block in unrun:
        compile(block.text, page, "exec")
    pytest.skip("; ".join(f"line {block.line}: {block.detail}" for block in unrun))


@pytest.mark.reads_programs
@pages_with("^<!-- from")
def test_quotations(blocks):
    def lines(text):
        return "\n" + "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())

    for block in blocks:
        if block.mark == "from":
            source = lines((ROOT / block.detail).read_text())
            for part in map(lines, re.split(r"(?m)^ *\.\.\.,?$", block.text)):
                assert part in source, f"line {block.line}: {block.detail} no longer has{part}"
                source = source[source.index(part) + len(part) - 1 :]

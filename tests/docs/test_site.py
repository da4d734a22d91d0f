"""The built manual is complete, and stands on its own."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", folder], cwd=ROOT, check=True)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.html")}


@pytest.mark.parametrize(
    "module",
    [
        *("", ".functional", ".ops", ".layers", ".quant", ".parallel"),
        *(".backend", ".integrations.transformers"),
    ],
)
def test_every_public_name_has_one_entry(site, module):
    module = importlib.import_module(f"tileops{module}")
    entries = re.findall(r'<h3 id="(tileops[\w.]+)"', "".join(site.values()))
    for name in module.__all__:
        if not isinstance(getattr(module, name), type(module)):
            assert entries.count(f"{module.__name__}.{name}") == 1, f"{name}, in docs/api/"


def test_nothing_is_fetched_from_outside(site):
    for name, html in site.items():
        assert not re.findall(r'<(?:script|link|img|iframe)\b[^>]*="(?:https?:)?//.*', html), name


def test_a_link_out_of_the_docs_folder_shows_the_file(site):
    assert 'href="source/examples/llama.py.html"' in site["index.html"]
    assert "PagedKVCache" in site["source/examples/llama.py.html"].partition("<article")[2]

"""MkDocs hooks that let the same links work in the repository and in the site.

The README becomes the front page, and a file or folder that a page links to outside docs/
becomes a page under source/.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
README = DOCS.parent / "README.md"
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", content=README.read_text()))
    targets = {
        _target(file, link)
        for file in files.documentation_pages()
        for link in _RELATIVE_LINK.findall(file.content_string)
    }
    for target in sorted(targets):
        # A missing target gets no page, so that the strict build names the link.
        if target.exists() and _uri(target).startswith("source/"):
            files.append(File.generated(config, _uri(target), content=_shown(target)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    up = "../" * uri.count("/")
    return _RELATIVE_LINK.sub(lambda link: up + _uri(_target(page.file, link[0])), markdown)


def _target(file: File, link: str) -> Path:
    source = README if file.src_uri == "index.md" else DOCS / file.src_uri
    return (source.parent / link).resolve()


def _uri(target: Path) -> str:
    if target == README:
        return "index.md"
    if target.is_relative_to(DOCS):
        return str(target.relative_to(DOCS))
    return f"source/{target.relative_to(README.parent)}.md"


def _shown(target: Path) -> str:
    if target.is_dir():
        text = "\n".join(sorted(path.name for path in target.glob("[!.]*") if path.is_file()))
    else:
        text = target.read_text()
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return (
        "---\nsearch:\n  exclude: true\n---\n"
        f"# `{target.relative_to(README.parent)}`\n\n{fence}{target.suffix[1:]}\n{text}\n{fence}\n"
    )

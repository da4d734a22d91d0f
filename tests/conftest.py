"""The manual's fenced blocks.

A page's Python blocks run in order, in one namespace. A comment on the line before a fence, which
readers do not see, says otherwise:

    <!-- gpu -->           runs in a test marked `gpu`, after the blocks above it
    <!-- from: PATH -->    is quoted from that file; a line of `...` leaves some out
    <!-- prints -->        lines that the block before it prints, in order; `...` is any text
    <!-- file -->          is saved under the name in its first line, by a guide's test
    <!-- not run: WHY -->  is reported as a skipped test
"""

import re
from typing import NamedTuple

import pytest

FENCE = re.compile(
    r"^(?:<!-- (?P<mark>[^:\n]+?)(?:: (?P<detail>.+))? -->\n)?"
    r"(?P<fence>```+)(?P<language>.*)\n(?P<text>(?s:.*?))^(?P=fence)$",
    re.MULTILINE,
)


class Block(NamedTuple):
    line: int
    language: str
    mark: str | None
    detail: str | None
    text: str

    def assert_printed(self, output):
        lines = iter(output.splitlines())
        for wanted in self.text.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in wanted.split("..."))
            found = any(re.fullmatch(pattern, line.strip()) for line in lines)
            assert found, f"line {self.line}: {wanted!r} is missing from\n{output}"


@pytest.fixture
def blocks(page):
    text = page.read_text()
    assert not re.search(r"^[ >]*(```|~~~)", FENCE.sub("", text), re.MULTILINE), "an unread fence"
    return [
        Block(
            text.count("\n", 0, match.start("text")),
            *match.group("language", "mark", "detail", "text"),
        )
        for match in FENCE.finditer(text)
    ]

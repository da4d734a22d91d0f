"""Tables, and text from result files that must stay text in them."""

import html
import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def text(value: object) -> str:
    one_line = html.escape(" ".join(str(value).split()), quote=False)
    # An underscore inside a word is no emphasis.
    return re.sub(r"[\\|*`\[\]]|(?<![^\W_])_", r"\\\g<0>", one_line)


def short_commit(commit: str | None) -> str:
    return text(re.sub(r"(?<=^[0-9a-f]{7})[0-9a-f]+", "", commit or "unknown"))

"""The code of docs/frameworks.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/frameworks.md"
_PARTS = re.findall(r"^#+ ([^\n]+)$|^```(\w+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S)


def _by_heading():
    snippets, heading = {}, None
    for title, language, code in _PARTS:
        heading = title or heading
        if code and language != "sh":
            assert heading not in snippets, f"{heading} has a second snippet, which no test runs"
            snippets[heading] = code
    return snippets


SNIPPETS = _by_heading()


def run_snippet(heading, **given):
    """Returns its variables."""
    exec(compile(SNIPPETS[heading], f"{PAGE.name}: {heading}", "exec"), given)
    return given

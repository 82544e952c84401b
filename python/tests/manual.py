"""The code blocks of the Markdown pages, so that tests run the very text that users read."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

# A comment in a block is no heading, since the block's match has consumed it.
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)$|^( *)```(\w*)\n(.*?)^\2```$", re.M | re.S)


class Snippet(NamedTuple):
    page: str
    heading: str
    language: str
    text: str
    line: int

    def __str__(self):
        return f"{self.page}:{self.line}"

    def run(self, /, **names):
        """Returns its variables. Of a diff, the new side runs."""
        return self._run(self._side("+", "-") if self.language == "diff" else self.text, names)

    def run_old_side(self, **names):
        return self._run(self._side("-", "+"), names)

    def _side(self, kept, dropped):
        lines = ("" if line.startswith(dropped) else line for line in self.text.splitlines())
        return "\n".join(re.sub(f"^[{kept} ] ", "", line) for line in lines)

    def _run(self, code, names):
        """A traceback shows the page's own line."""
        exec(compile("\n" * self.line + code, ROOT / self.page, "exec"), names)
        return names


def snippets_of(page, languages=("python", "diff")):
    """In their order on the page, whose path is relative to the repository."""
    text, heading, found = (ROOT / page).read_text(encoding="utf-8"), "", []
    for match in _HEADING_OR_BLOCK.finditer(text):
        title, indent, language, code = match.groups()
        heading = title or heading
        if language in languages:
            line = text.count("\n", 0, match.start()) + 1
            found.append(Snippet(page, heading, language, re.sub(f"(?m)^{indent}", "", code), line))
    return found

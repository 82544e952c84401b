"""The text to learn from, and its tokens."""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from console.command_line import ROOT

MIN_CHARACTERS = 10_000
BYTES = 256

_PASSAGE = 2048
_WORD = re.compile(r" ?\w+|.", re.DOTALL)


class Corpus(NamedTuple):
    train: str
    held_out: str


def read_text(path: Path) -> str:
    """Drops a byte-order mark and turns CRLF into LF. A ValueError says why a file cannot serve."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read '{path}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"'{path}' is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise ValueError(f"'{path}' is not UTF-8 text: it has zero bytes")
    if len(text) < MIN_CHARACTERS:
        raise ValueError(
            f"'{path}' is too short: {len(text)} characters, and training needs {MIN_CHARACTERS}"
        )
    return text


def project_text() -> str:
    """This project's docs and C sources."""
    files = [ROOT / "README.md"]
    for folder in ("docs", "include", "src", "quant", "kernels"):
        paths = sorted((ROOT / folder).rglob("*"))
        files += [path for path in paths if path.suffix in (".md", ".c", ".h", ".hpp")]
    return "".join(file.read_text(encoding="utf-8-sig") for file in files)


def split(text: str) -> Corpus:
    """Holds out a tenth, in passages from all over the text, so that both parts are of one kind."""
    length = min(_PASSAGE, len(text) // 10)
    passages = [text[start : start + length] for start in range(0, len(text), length)]
    held_out = "".join(passages[9::10])
    del passages[9::10]
    return Corpus("".join(passages), held_out)


def add_text_option(parser: argparse.ArgumentParser) -> None:
    described = "UTF-8 (default: this project's docs and code)"
    parser.add_argument("--text", type=Path, metavar="FILE", help=described)


def corpus_of(text_option: Path | None) -> Corpus:
    return split(read_text(text_option) if text_option else project_text())


class Words:
    """A token for each of a text's commonest words. All else is spelled in bytes."""

    def __init__(self, text: str, size: int) -> None:
        counts = Counter(word for word in _WORD.findall(text) if len(word.encode()) > 1)
        commonest = counts.most_common(size - BYTES)
        self._tokens = {word: [BYTES + rank] for rank, (word, _) in enumerate(commonest)}

    def encode(self, text: str) -> list[int]:
        return [t for word in _WORD.findall(text) for t in self._tokens.get(word) or word.encode()]

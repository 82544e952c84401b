"""The code of docs/frameworks.md, by its heading."""

from manual import snippets_of

_ALL = snippets_of("docs/frameworks.md", ("python", "diff", "yaml", "toml", "json"))
SNIPPETS = {each.heading: each for each in _ALL}
assert len(SNIPPETS) == len(_ALL), "a heading has a second snippet, which no test runs"


def run_snippet(heading, **given):
    """Returns its variables."""
    return SNIPPETS[heading].run(**given)

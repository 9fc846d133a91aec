"""The samples in the docs, run as a reader would: in order, in one folder and one namespace.

A policy is saved as `ratelimit.toml` (or `.yaml`) and loaded. Python is run, unless its first
line names a file to save it in. A `pycon` sample is a doctest.
"""

import doctest
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from asgi_ratelimit import Limiter

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]
NEEDS_MCP_2 = "version 2 of the MCP SDK needs a newer pydantic than the lowest FastAPI"

_PARTS = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ (.*?)$", re.MULTILINE | re.DOTALL)


class Sample(NamedTuple):
    section: str
    language: str
    text: str
    line: int

    @property
    def file(self):
        named = re.match(r"# (\S+\.py)\n", self.text)
        return named and named[1]


class Page:
    def __init__(self, name):
        self.path = ROOT / name
        self.text = self.path.read_text("utf-8")
        self.headings, self.samples = [], []
        for part in _PARTS.finditer(self.text):
            if part[3]:
                self.headings.append(part[3])
            else:
                line = self.text.count("\n", 0, part.start(2))
                self.samples.append(Sample(self.headings[-1], part[1], part[2], line))

    def only(self, language):
        [text] = [sample.text for sample in self.samples if sample.language == language]
        return text

    def table_under(self, heading, ordinal=0):
        """The cells of each row of a table."""
        section = re.split(rf"^#+ {re.escape(heading)}$", self.text, flags=re.MULTILINE)[1]
        rows = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[ordinal].splitlines()[2:]
        return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]

    def run(self, upto=None, since=None):
        """Runs the samples of these two sections and those between; by default, of all."""
        names = {"__name__": "sample"}
        first = self.headings.index(since) if since else 0
        sections = self.headings[first : self.headings.index(upto) + 1 if upto else None]
        for sample in self.samples:
            if sample.section in sections:
                self._run(sample, names)
        return SimpleNamespace(**names)

    def _run(self, sample, names):
        if sample.language == "yaml" and sample.text.startswith("groups:"):
            pass  # rules for Prometheus, which tests/docs/test_operating.py checks
        elif sample.language in ("toml", "yaml"):
            Limiter.from_file(_save(f"ratelimit.{sample.language}", sample.text))
        elif sample.file:
            _save(sample.file, sample.text)
        elif sample.language == "python":
            exec(compile("\n" * sample.line + sample.text, self.path, "exec"), names)
        elif sample.language == "pycon":
            where = (sample.section, str(self.path), sample.line)
            test = doctest.DocTestParser().get_doctest(sample.text, names, *where)
            report = []
            failed, tried = doctest.DocTestRunner().run(test, out=report.append, clear_globs=False)
            assert tried and not failed, "".join(report)
            names.update(test.globs)
        else:
            assert sample.language in ("sh", "console", "http", "text"), "nothing would run this"


def _save(name, text):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path

"""The manual's pages, read as Markdown."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.processes import ROOT


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @property
    def tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text("utf-8"))

    def blocks(self, *languages):
        """The fenced blocks in these languages, or else in any."""
        fences = [token for token in self.tokens if token.type == "fence"]
        return [fence.content for fence in fences if fence.info in languages or not languages]

    def inline(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    @property
    def commands(self):
        """The lines of the shell blocks, with continued ones joined and comments removed."""
        lines = "".join(self.blocks("sh")).replace("\\\n", "").splitlines()
        return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]

    @property
    def files(self):
        """A block whose first line is a comment with a file's name, such as `# rules.yaml`, is that file."""
        return {named[1]: block for block in self.blocks() if (named := re.match(r"# ([\w./-]+\.\w+)\n", block))}

    @property
    def program(self):
        """The Python blocks that are not files. Each may use what those before it made."""
        return "\n".join(block for block in self.blocks("python") if block not in self.files.values())

    @property
    def anchors(self):
        tokens = self.tokens
        titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]

"""The README and the manual as programs: a page's Python blocks, one after another."""

import re

from tests.support.process import ROOT

# What the blocks use without defining it.
PATH_NAMES = "model_path, vision_model_path, mmproj_path, embedding_model_path, reranker_path"


def program_of(page):
    """The prose is blanked, so that a line has the number that it has in the page. The first line is free."""
    pieces = re.split(r"(?<=^```python\n)(.*?)(?=^```)", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return "".join(piece if index % 2 else "\n" * piece.count("\n") for index, piece in enumerate(pieces))


PROGRAMS = {page.name: program for page in sorted(ROOT.glob("docs/*.md")) if (program := program_of(page)).strip()}

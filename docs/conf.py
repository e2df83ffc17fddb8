"""Sphinx's settings for `make docs`.

The API page imports the built package, because the optimizers get their signatures at run time.
"""

import re
from typing import Any

project = html_title = "fusedopt"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"
# Headings get the anchors that a git host gives them, so that a link works in both places.
myst_heading_anchors = 3

# The docstrings are in Keras's style: Markdown, with Google's sections.
default_role = "literal"
napoleon_custom_sections = ["Reference"]
# Spelled out, the unions of numbers, tensors and schedules would bury the names and defaults.
autodoc_typehints = "none"


def _convert_links(
    app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]
) -> None:
    lines[:] = [re.sub(r"\[(.+?)\]\((https:.+?)\)", r"`\1 <\2>`__", line) for line in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _convert_links)

"""Formulas become MathML as the site is built, so that reading it needs no script or network."""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

_CONVERTER = LatexToMathML(fancy_error=False)
_LOG = logging.getLogger(__name__)


def _visit(writer: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    latex, block = node.astext(), isinstance(node, nodes.math_block)
    try:
        mathml = _CONVERTER.convert_with_local_state(latex, displaystyle=block)
    except LatexError as error:
        _LOG.warning("bad formula %s: %s", latex.strip(), error, location=node)
    else:
        writer.body.append(f'<div class="formula">{mathml}</div>' if block else mathml)
    raise nodes.SkipNode


def _find_stray_dollars(app: Sphinx, page: nodes.document) -> None:
    """A formula that is not closed, or is cut by a table's bar, is parsed as plain text."""
    for text in page.findall(nodes.Text):
        if "$" in text and not isinstance(text.parent, nodes.literal | nodes.FixedTextElement):
            _LOG.warning("a formula is not closed: %s", text, location=text.parent)


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (_visit, None), (_visit, None))
    app.connect("doctree-read", _find_stray_dollars)

"""The manual's site. Its source is the repository's root, so that it reaches the notebooks."""

import sys
from pathlib import Path

import pbjax

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project, release = "pbjax", pbjax.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
extensions += ["audit_rows", "gallery", "mathematics", "navigation", "reference"]  # in _site
root_doc = "docs/index"
include_patterns = ["docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "pbjax", "scripts", "tests"]

# The pages use only Markdown that a Git host renders too.
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_labels = False
myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True
smartquotes_action = "D"  # dashes only: quoted option values must stay as they are typed

default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_attr_annotations = napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"pbjax {release}"
html_math_renderer = "mathml"
html_static_path = ["_site/site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_show_sphinx = html_domain_indices = False

"""Sphinx's settings for the manual."""

import dfpd_jax

project, release = "dfpd_jax", dfpd_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"

autodoc_default_options = {"members": True, "inherited-members": "object, tuple, Options"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_class_signature = "separated"
napoleon_use_ivar = True

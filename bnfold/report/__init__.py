"""Lays out the description of a result as terminal text, Markdown or HTML. It knows no command."""

"""Renders the description of a result as terminal text, Markdown or HTML, in the same way for every command."""

"""Draws the plain documents that `--json` prints."""

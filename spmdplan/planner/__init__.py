"""Prices layouts from the traced program, and searches for the best."""

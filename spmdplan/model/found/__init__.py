"""Finds a model's parts in its trace, for a model that was given with no `stages`."""

"""Rewrites of jaxprs that change how a step runs and never what it computes."""

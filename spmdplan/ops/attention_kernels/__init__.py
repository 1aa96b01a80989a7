"""Causal attention on one device. Each kernel takes `[batch, length, heads, head_dim]`, grouped or not.

With `starts`, which gives each token the index at which its document starts, a token sees only its own document.
`scoring` holds any window, scale and soft cap. The heads of v may have a size of their own.
"""

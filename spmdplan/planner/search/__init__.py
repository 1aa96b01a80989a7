"""The strategies that a model and a cluster allow, and the search for the best of them."""

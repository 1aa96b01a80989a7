"""The model families in Flax NNX, with logical axis names and nothing else about sharding."""

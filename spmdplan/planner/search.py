"""Finds the fastest strategy that fits, and its runners-up."""

from dataclasses import dataclass

from spmdplan.planner.pricing import Price, Pricer
from spmdplan.planner.space import Space

ALTERNATIVES = 5


@dataclass(frozen=True)
class Ranking:
    best: Price
    alternatives: list[Price]
    candidates: int


def search(pricer: Pricer, space: Space) -> Ranking:
    """Runners-up are the best of other meshes, where there are any: they differ most from the winner."""
    by_mesh = [sorted(map(pricer.price, space.strategies(mesh)), key=merit) for mesh in space.meshes()]
    leaders = sorted((prices[0] for prices in by_mesh), key=merit)
    others = sorted((price for prices in by_mesh for price in prices[1 : ALTERNATIVES + 1]), key=merit)
    best, *alternatives = (leaders + others)[: ALTERNATIVES + 1]
    return Ranking(best, sorted(alternatives, key=merit), sum(map(len, by_mesh)))


def merit(price: Price) -> tuple[bool, float, int]:
    """Among those that fit, the fastest; if none does, the smallest."""
    peak = price.memory_bytes["peak"]
    return not price.fits, price.step_seconds if price.fits else peak, peak

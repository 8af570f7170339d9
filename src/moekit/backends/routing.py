"""Routing on whichever device holds the logits."""

from moekit.routing import Routing, Scores, route


def route_on_device(scores: Scores) -> Routing:
    return route(scores)

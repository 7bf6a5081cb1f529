"""Walk the data flow of an FX graph, with networkx."""

import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

import networkx as nx
from torch import fx

Steps = Callable[[fx.Node], Iterable[fx.Node]]


def flow_of(graph: fx.Graph) -> "nx.DiGraph[Any]":
    """An edge leads from each operand to its user. The graph keeps it, and may only grow at its end."""
    flow: nx.DiGraph[Any] = vars(graph).setdefault("fxnan_flow", nx.DiGraph())
    flow.add_node(graph, position=-1)  # has no edges, and stands for the starts of a search from several nodes
    new = list(itertools.takewhile(lambda node: node not in flow, reversed(graph.nodes)))[::-1]
    flow.add_nodes_from((node, {"position": at}) for at, node in enumerate(new, len(flow)))
    flow.add_edges_from((operand, node) for node in new for operand in node.all_input_nodes)
    return flow


def breadth_first(starts: Iterable[fx.Node], steps: Steps) -> dict[fx.Node, fx.Node | None]:
    """Each node that can be reached, the nearest first, with the node before it on a shortest way."""
    if not (first := list(starts)):
        return {}
    root = first[0].graph
    edges = nx.generic_bfs_edges(flow_of(root), root, lambda node: iter(first if node is root else steps(node)))
    return {node: None if before is root else before for before, node in edges}


def ancestors(nodes: Iterable[fx.Node], stops: Container[fx.Node] = ()) -> list[fx.Node]:
    """The nodes and all that they are computed from, the nearest first. The search ends at the `stops`."""
    return list(breadth_first(nodes, lambda node: () if node in stops else node.all_input_nodes))


def cone_of(nodes: Iterable[fx.Node], stops: Container[fx.Node] = ()) -> list[fx.Node]:
    """As `ancestors`, in the order in which they run."""
    if not (found := ancestors(nodes, stops)):
        return []
    known = flow_of(found[0].graph).nodes
    return sorted(found, key=lambda node: known[node]["position"])


def descendants(nodes: Iterable[fx.Node], among: Container[fx.Node] | None = None) -> set[fx.Node]:
    """The nodes and all that are computed from them."""
    return set(breadth_first(nodes, lambda node: (each for each in node.users if among is None or each in among)))

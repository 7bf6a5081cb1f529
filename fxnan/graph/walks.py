"""Walk the data flow of an FX graph. Each walk imports networkx, whose 12 MB a healthy run need not pay for."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import fx

if TYPE_CHECKING:
    import networkx as nx

Steps = Callable[[fx.Node], Iterable[fx.Node]]


def flow_of(graph: fx.Graph) -> "nx.DiGraph[Any]":
    """An edge leads from each operand to its user. The graph keeps it, and may only grow at its end."""
    import networkx as nx

    flow: nx.DiGraph[Any] = vars(graph).setdefault("fxnan_flow", nx.DiGraph())
    flow.add_node(graph, position=-1)  # has no edges, and stands for the starts of a search from several nodes
    new = list(itertools.takewhile(lambda node: node not in flow, reversed(graph.nodes)))[::-1]
    flow.add_nodes_from((node, {"position": at}) for at, node in enumerate(new, len(flow)))
    flow.add_edges_from((operand, node) for node in new for operand in node.all_input_nodes)
    return flow


def breadth_first(starts: Iterable[fx.Node], steps: Steps) -> dict[fx.Node, fx.Node | None]:
    """Each node that can be reached, the nearest first, with the node before it on a shortest way."""
    import networkx as nx

    if not (first := list(starts)):
        return {}
    root = first[0].graph
    edges = nx.generic_bfs_edges(flow_of(root), root, lambda node: iter(first if node is root else steps(node)))
    return {node: None if before is root else before for before, node in edges}


def levels_of(graph: fx.Graph, nodes: Iterable[fx.Node]) -> list[list[fx.Node]]:
    """The nodes, grouped by the length of the longest chain among them that leads to each."""
    import networkx as nx

    return list(nx.topological_generations(nx.DiGraph(flow_of(graph).subgraph(nodes))))


def heaviest_path(graph: fx.Graph, weights: Mapping[fx.Node, float], ends: Mapping[fx.Node, float]) -> list[fx.Node]:
    """It has the greatest sum of its nodes' `weights`, plus the bonus of the one among the `ends` at which it stops."""
    import networkx as nx

    flow: nx.DiGraph[Any] = nx.DiGraph()
    flow.add_weighted_edges_from((a, b, weights.get(b, 0.0)) for a, b in flow_of(graph).edges)
    flow.add_weighted_edges_from((node, graph, bonus) for node, bonus in ends.items())
    return [node for node in nx.dag_longest_path(flow) if node is not graph]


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

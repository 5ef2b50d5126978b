"""A jaxpr in which nodes stand for some of the equations.

A pass is a pure function. It makes an offer for every place at once, from the same graph. Where
offers claim the same equation, the op that stands last gets it, since that waits for the others'
results anyway. Those try again. So nothing depends on the order in which places are visited.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from jax.extend.core import Var

from jaxconv._graph.match.graph import Builder, Graph
from jaxconv._graph.match.jaxprs import Equation, trace, with_equations
from jaxconv._graph.nodes.fusion import Node
from jaxconv._graph.scopes import Scope

Lift = Callable[[Graph, Equation, Scope], Node | None]
Kind = TypeVar("Kind", bound=Node)


class Program:
    def __init__(self, jaxpr: Any, scope: Scope, is_eager: bool) -> None:
        self._jaxpr, self._scope, self._graph = jaxpr, scope, Graph(jaxpr, is_eager)
        self._nodes: dict[Equation, Any] = {}  # by the equation of each one's op

    def lift(self, find: Lift) -> None:
        """Puts a node wherever `find` gives one for an equation that is still free."""
        graph = self._graph
        self._settle(
            graph.eqns, lambda eqn: None if eqn in graph.taken else find(graph, eqn, self._scope)
        )

    def grow(self, kind: type[Kind], step: Callable[[Graph, Kind], Kind]) -> None:
        """Replaces each node of that kind by one that claims the same equations, or more."""
        places = [eqn for eqn, node in self._nodes.items() if isinstance(node, kind)]
        self._settle(places, lambda eqn: step(self._graph, self._nodes[eqn]))

    def link(
        self, step: Callable[[Graph, Mapping[Equation, Node]], Mapping[Equation, Node]]
    ) -> None:
        """Replaces nodes that are to work together. They may claim what lies between them."""
        for eqn, node in step(self._graph, self._nodes).items():
            self._nodes[eqn] = node
            self._graph.taken.update(node.claims)

    def _settle(
        self, places: Collection[Equation], offer: Callable[[Equation], Node | None]
    ) -> None:
        while offers := {place: node for place in places if (node := offer(place))}:
            places = []
            for place in sorted(offers, key=self._graph.position.__getitem__, reverse=True):
                own = self._nodes[place].claims if place in self._nodes else ()
                if self._graph.taken.isdisjoint(more := set(offers[place].claims).difference(own)):
                    self._nodes[place] = offers[place]
                    self._graph.taken |= more
                    inputs = offers[place].inputs
                    self._graph.read.update(atom for atom in inputs if isinstance(atom, Var))
                else:
                    places.append(place)
            assert len(places) < len(offers), "a pass has claimed an equation that was not free"

    def emit(self, other: Callable[[Equation], Equation] | None = None) -> Any:
        """Each fusion runs where its last equation stood. With no change, it is the same jaxpr."""
        graph, fusions = self._graph, (f for node in self._nodes.values() for f in node.fusions())
        by_last = {max(fusion.eqns, key=graph.position.__getitem__): fusion for fusion in fusions}
        if not by_last and other is None:
            return self._jaxpr
        builder, changed = Builder(), bool(by_last)
        for eqn in graph.eqns:
            if found := by_last.get(eqn):
                body = trace(found.__call__, found.inputs, found.op)
                builder.inline(body, found.inputs, found.outputs, found.op)
                for reader in found.held:
                    builder.add(reader)
            elif eqn not in graph.taken:
                new = other(eqn) if other else eqn
                changed |= new is not eqn
                builder.add(new)
        if not changed:
            return self._jaxpr
        return with_equations(self._jaxpr, builder.eqns, builder.read(graph.outvars))

    def written_out(self) -> "Program":
        """With equations in place of its nodes, for later passes to see."""
        return Program(self.emit(), self._scope, self._graph.is_eager) if self._nodes else self

"""What holds for an equation because of where it stands, which its name stack tells."""

import re
from typing import NamedTuple

from jaxconv._core.notes import Note, explaining
from jaxconv._core.options import Options, current_options, options_in
from jaxconv._graph.match.jaxprs import Equation


def is_under_grad(eqn: Equation) -> bool:
    return bool(re.search(r"\bjvp\(", str(eqn.source_info.name_stack)))


class Scope(NamedTuple):
    options: Options  # without a note
    explanation: object  # whose notes a rewritten jaxpr carries
    # Its gradients are written out elsewhere: it is under a `grad`, or in a derivative rule.
    is_differentiated: bool = False
    is_rematerialised: bool = False

    @classmethod
    def current(cls) -> "Scope":
        return cls(current_options()._replace(note=None), explaining.value)

    def of(self, eqn: Equation) -> "Scope":
        names = str(eqn.source_info.name_stack)
        return self._replace(
            options=self.options._replace(**options_in(names)),
            is_differentiated=self.is_differentiated or is_under_grad(eqn),
        )

    def for_call(self) -> Options:
        """Those of a call that is put in here."""
        note = Note(is_differentiated=self.is_differentiated) if self.explanation else None
        return self.options._replace(note=note, in_model=True)

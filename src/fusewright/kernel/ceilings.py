"""A GPU computes addresses much faster in 32 bits than in 64. Ranges cannot show that an index fits where sizes are
open without bound, so the kernel assumes it, under one guard: a ceiling on all such indices, written in the sizes."""

from fusewright.index import Expr, Index, Operation, Var, maximum, variables
from fusewright.index.expr import ITERATION, Atom, Monomial, from_terms, terms_of
from fusewright.index.guards import is_within, traced

LARGEST = 2**31 - 2
HEADROOM = 256  # An index that could not grow this many times from its typical size gets 64 bits.


class Ceilings:
    def __init__(self) -> None:
        self.meanings: dict[str, Index] = {}  # Variables that stand for an expression have it here.
        self._atoms: dict[Atom, Index] = {}
        self._narrow: dict[Index, bool] = {}
        self._highest: dict[Monomial, int] = {}  # This sum is no less than the ceiling of any index that was narrowed.

    def may_narrow(self, x: Index) -> bool:
        if x not in self._narrow:
            self._narrow[x] = traced(ceiling := self._ceiling(x)) <= LARGEST // HEADROOM
            for monomial, coefficient in terms_of(ceiling).items() if self._narrow[x] else ():
                self._highest[monomial] = max(self._highest.get(monomial, 0), coefficient)
        return self._narrow[x]

    def guard(self) -> None:
        fits = is_within(from_terms(self._highest), LARGEST)
        assert fits, "the ceiling of a kernel's indices has too many terms"

    def _ceiling(self, x: Index) -> Index:
        """Return a sum of products of sizes that the magnitude of x cannot exceed. None of its atoms is negative."""
        total: Index = 0
        for monomial, coefficient in terms_of(x).items():
            term: Index = abs(coefficient)
            for atom in monomial:
                if atom not in self._atoms:
                    self._atoms[atom] = self._of_atom(atom)
                term *= self._atoms[atom]
            total += term
        return total

    def _of_atom(self, atom: Atom) -> Index:
        whole, largest = Expr({(atom,): 1}), max(-atom.lo, atom.hi)
        if _is_size(whole):
            return whole if atom.lo >= 0 else maximum(maximum(whole, -whole), 0)
        if largest <= HEADROOM**2 and not atom.top:
            return largest
        if isinstance(atom, Var):
            meaning = atom.top or self.meanings.get(atom.name)
            return largest if meaning is None else self._ceiling(meaning)
        assert isinstance(atom, Operation)
        left, right = self._ceiling(atom.left), self._ceiling(atom.right)
        if atom.kind == "//":
            return self._ceiling(left // atom.right + 1) if _is_size(atom.right) else left
        if atom.kind == "%":
            return right
        if atom.kind == "min" and atom.lo >= -HEADROOM:
            return min(left, right, key=traced) - min(atom.lo, 0)
        return left + right


def _is_size(x: Index) -> bool:
    """Tell whether a run knows the value before it starts, unlike a kernel's variables or a loop's iteration."""
    return not any(var.name.startswith(("@", "#", ITERATION)) for var in variables(x))

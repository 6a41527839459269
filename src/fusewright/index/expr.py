"""Integer expressions with value ranges: the one algebra behind sizes, layouts and addresses.

An expression is a polynomial over atoms. An atom is a variable, or a quotient, remainder, minimum or maximum that no
rule could remove. Whatever is constant is a plain `int`, so fixed shapes are ordinary tuples.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from fusewright.collecting import memoised

ITERATION = "iteration"  # The name of a loop's variable begins with this. Unlike a size, it changes during a run.


class Atom:
    """Atoms with equal keys are one object, so they compare and hash by identity."""

    key: str
    lo: int
    hi: int
    complexity = 1
    top: Expr | None = None  # This inclusive upper bound is in terms of sizes, and tighter than `hi`.
    variables: frozenset[Var]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), {name: x for name, x in vars(self).items() if name != "variables"})


class Var(Atom):
    name: str
    example: int | None = None  # A size had this value when the graph was traced.


class Operation(Atom):
    kind: str
    left: Index
    right: Index


_atoms: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_atoms_lock = threading.Lock()
_KEY = operator.attrgetter("key")


def _unpickled(kind: type[Atom], fields: dict[str, Any]) -> Atom | None:
    vars(atom := kind()).update(fields)
    return _interned(atom).atom


def _interned(atom: Any) -> Expr:
    atom.variables = frozenset({atom}) if isinstance(atom, Var) else variables(atom.left, atom.right)
    with _atoms_lock:
        return Expr({(_atoms.setdefault(atom.key, atom),): 1})


class _Entry(weakref.ref["Expr"]):
    __slots__ = ("key",)
    key: frozenset[tuple[Monomial, int]]


_expressions: dict[frozenset[tuple[Monomial, int]], _Entry] = {}


def _forget(entry: _Entry, table: Any = _expressions, remove: Any = _remove_dead_weakref) -> None:
    remove(table, entry.key)


class Expr:
    """A sum of monomials with integer coefficients. Equal ones are one object, so `==` compares structure, and results
    can be remembered cheaply. See `guards` for questions of value."""

    # Writing a kernel makes these by the hundred thousand, and `cached_property` would take a lock for each answer.
    __slots__ = ("__weakref__", "_bounds", "_ordered", "_variables", "terms")

    terms: dict[Monomial, int]
    _ordered: list[tuple[Monomial, int]] | None
    _variables: frozenset[Var] | None
    _bounds: tuple[int, int] | None

    def __new__(cls, terms: dict[Monomial, int]) -> Expr:
        """A `WeakValueDictionary` would take three times as long, and need a lock. Each step here is atomic."""
        if (entry := _expressions.get(key := frozenset(terms.items()))) and (x := entry()):
            return x
        made = object.__new__(cls)
        made.terms, made._ordered, made._variables, made._bounds = terms, None, None, None
        (entry := _Entry(made, _forget)).key = key
        while not (x := _expressions.setdefault(key, entry)()):
            _remove_dead_weakref(_expressions, key)
        return x

    @property
    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms in an order that is the same in every process, highest degree first."""
        if self._ordered is None:
            self._ordered = sorted(self.terms.items(), key=lambda term: (-len(term[0]), list(map(_KEY, term[0]))))
        return self._ordered

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for monomial in self.terms for atom in monomial])
        return self._variables

    @property
    def bounds(self) -> tuple[int, int]:
        if self._bounds is None:
            lo = hi = 0
            for monomial, coefficient in self.terms.items():
                least, greatest = _range_of(monomial)
                lo += coefficient * (least if coefficient > 0 else greatest)
                hi += coefficient * (greatest if coefficient > 0 else least)
            self._bounds = lo, hi
        return self._bounds

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is nothing more."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __repr__(self) -> str:
        def show(monomial: Monomial, coefficient: int) -> str:
            factors = [a.name if isinstance(a, Var) else _show_operation(a) for a in monomial]
            return "*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors])

        return " + ".join(show(*term) for term in self.ordered).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        if type(other) is int or type(other) is Expr:
            return _sum(self, other, 1)
        return _sum(self, int(other), 1) if hasattr(other, "__index__") else NotImplemented

    def __mul__(self, other: Index) -> Index:
        if type(other) is int or type(other) is Expr:
            return _product(self, other)
        return _product(self, int(other)) if hasattr(other, "__index__") else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        if type(other) is int or type(other) is Expr:
            return _sum(self, other, -1)
        return _sum(self, int(other), -1) if hasattr(other, "__index__") else NotImplemented

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return _divide(self, divisor if isinstance(divisor, Expr) else int(divisor))[0]

    def __mod__(self, divisor: Index) -> Index:
        return _divide(self, divisor if isinstance(divisor, Expr) else int(divisor))[1]

    def __rfloordiv__(self, dividend: int) -> Index:
        return _divide(int(dividend), self)[0]

    def __rmod__(self, dividend: int) -> Index:
        return _divide(int(dividend), self)[1]

    def __lt__(self, other: Index) -> Condition:
        return Condition(other - 1 - self)

    def __le__(self, other: Index) -> Condition:
        return Condition(other - self)

    def __gt__(self, other: Index) -> Condition:
        return Condition(self - 1 - other)

    def __ge__(self, other: Index) -> Condition:
        return Condition(self - other)


@memoised
def _sum(x: Expr, other: Index, sign: int) -> Index:
    terms = x.terms.copy()
    for monomial, coefficient in terms_of(other).items():
        if total := terms.get(monomial, 0) + sign * coefficient:
            terms[monomial] = total
        else:
            terms.pop(monomial, 0)
    return Expr(terms) if len(terms) > (() in terms) else terms.get((), 0)


@memoised
def _product(x: Expr, other: Index) -> Index:
    if not isinstance(other, Expr):
        return Expr({monomial: c * other for monomial, c in x.terms.items()}) if other else 0
    terms: dict[Monomial, int] = {}
    for left, a in x.terms.items():
        for right, b in other.terms.items():
            monomial = tuple(sorted(left + right, key=_KEY)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


@dataclass(frozen=True)
class Condition:
    """A comparison of indices, for a kernel to make. It holds where its margin is not negative."""

    margin: Index

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self.margin} >= 0 is not known until the kernel runs; use k.when, or a guard")


Index: TypeAlias = int | Expr
Monomial: TypeAlias = tuple[Atom, ...]


@memoised
def _range_of(monomial: Monomial) -> tuple[int, int]:
    least = greatest = 1
    for atom in monomial:
        corners = least * atom.lo, least * atom.hi, greatest * atom.lo, greatest * atom.hi
        least, greatest = min(corners), max(corners)
    return least, greatest


def _show_operation(atom: Any) -> str:
    if atom.kind in ("min", "max"):
        return f"{atom.kind}({atom.left}, {atom.right})"
    left, right = (f"({x})" if isinstance(x, Expr) and not x.atom else f"{x}" for x in (atom.left, atom.right))
    return f"({left} {atom.kind} {right})"


def terms_of(x: Index) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Expr) else {(): int(x)}


def from_terms(terms: Mapping[Monomial, int]) -> Index:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if len(kept) > (() in kept) else kept.get((), 0)


def bounds(x: Index) -> tuple[int, int]:
    """Both ends are inclusive."""
    return x.bounds if isinstance(x, Expr) else (x, x)


def variables(*indices: Index) -> frozenset[Var]:
    found = [x.variables for x in indices if isinstance(x, Expr)]
    return found[0] if len(found) == 1 else frozenset().union(*found)


def complexity(*indices: Index) -> int:
    """Count the atoms that it takes to write the expressions out."""
    return sum(atom.complexity for x in indices for monomial in terms_of(x) for atom in monomial)


def _key(x: Index | None) -> str:
    if not isinstance(x, Expr):
        return str(x)
    return "+".join("*".join([str(c), *(atom.key for atom in monomial)]) for monomial, c in x.ordered)


def variable(name: str, lo: int, hi: int, *, example: int | None = None, top: Expr | None = None) -> Expr:
    """Return a variable in [lo, hi]. Two with the same name and range are the same variable."""
    var = Var()
    var.key = f"{name!r}[{lo},{hi},{example},{_key(top)}]"
    var.name, var.lo, var.hi, var.example, var.top = name, lo, hi, example, top
    return _interned(var)


@memoised
def counter(name: str, extent: Index) -> Index:
    """Return a variable that counts from 0 to extent - 1."""
    last = extent - 1
    if bounds(last)[1] <= 0:
        return 0
    return variable(name, 0, bounds(last)[1], top=last if isinstance(last, Expr) else None)


@memoised
def _operation(kind: str, left: Index, right: Index, lo: int, hi: int, top: Index = 0) -> Index:
    if lo == hi:
        return lo
    atom = Operation()
    atom.key = f"{kind}({_key(left)},{_key(right)})"
    atom.kind, atom.left, atom.right, atom.lo, atom.hi = kind, left, right, lo, hi
    atom.complexity = 1 + complexity(left, right)
    atom.top = top if isinstance(top, Expr) else None
    return _interned(atom)


def never_negative(x: Index) -> bool:
    """Tell whether x >= 0 can be proved. A counter is known to stay below its symbolic extent."""
    lo, hi = x.bounds if isinstance(x, Expr) else (x, x)
    return lo >= 0 or (hi >= 0 and _never_negative_below_tops(x))


@memoised
def _never_negative_below_tops(x: Index) -> bool:
    atoms = [atom for monomial in terms_of(x) for atom in monomial]
    if not any(atom.top for atom in atoms):
        return False
    least: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(x).items():
        for part, factor in terms_of(_extreme(monomial, coefficient < 0)).items():
            least[part] = least.get(part, 0) + coefficient * factor
    return bounds(from_terms(least))[0] >= 0


@memoised
def _extreme(monomial: Monomial, greatest: bool) -> Index:
    """Return a monomial with each of its counters at one end."""
    monotonic = all(atom.lo >= 0 for atom in monomial)
    return math.prod((a.top if greatest else a.lo) if monotonic and a.top else Expr({(a,): 1}) for a in monomial)


def minimum(a: Index, b: Index) -> Index:
    if never_negative(b - a):
        return a
    if never_negative(a - b):
        return b
    lo, hi = map(min, bounds(a), bounds(b))
    return _operation("min", a, b, lo, hi, top=b)


def maximum(a: Index, b: Index) -> Index:
    if never_negative(a - b):
        return a
    if never_negative(b - a):
        return b
    return _operation("max", a, b, *map(max, bounds(a), bounds(b)))


def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def common_factor(x: Index) -> int:
    """Return the greatest integer known to divide x; 0 for x = 0, which every integer divides."""
    return math.gcd(*terms_of(x).values())


@memoised
def _divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Floor quotient and remainder. A symbolic divisor is taken to be positive."""
    if isinstance(divisor, int) and (isinstance(x, int) or divisor == 0):
        return divmod(x if isinstance(x, int) else 0, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, remainder = _divide(-x, -divisor)
        return quotient, -remainder
    whole = _whole_multiples(x, divisor)
    rest = x - whole * divisor
    for rule in (_within_one_period, _drop_low_digits, _skewed, _merge_nested):
        if (result := rule(rest, divisor)) is not None:
            return whole + result[0], result[1]
    (lo, hi), (least, greatest) = bounds(rest), bounds(divisor)
    corners = [end // max(d, 1) for end in (lo, hi) for d in (least, greatest)]
    quotient = _operation("//", rest, divisor, min(corners), max(corners))
    return whole + quotient, _operation("%", rest, divisor, 0, greatest - 1, top=divisor - 1)


def _whole_multiples(x: Index, divisor: Index) -> Index:
    """Return the q in x = q*divisor + rest that can be read off term by term."""
    if isinstance(divisor, int):
        return from_terms({m: c // divisor for m, c in terms_of(x).items() if not m or c % divisor == 0})
    leading, scale = divisor.ordered[0]
    terms = {}
    for monomial, coefficient in terms_of(x).items():
        others = list(monomial)
        for atom in leading:
            if atom in others:
                others.remove(atom)
        if len(others) == len(monomial) - len(leading) and coefficient % scale == 0:
            terms[tuple(others)] = coefficient // scale
    return from_terms(terms)


def _within_one_period(x: Index, divisor: Index) -> tuple[Index, Index] | None:
    """x // d is a constant q when q*d <= x < (q + 1)*d."""
    q = bounds(x)[0] // divisor if isinstance(divisor, int) else 0
    rest = x - q * divisor
    return (q, rest) if never_negative(rest) and never_negative(divisor - 1 - rest) else None


def _drop_low_digits(x: Index, divisor: Index) -> tuple[Index, Index] | None:
    """(a*g + b) // (d*g) is a // d when 0 <= b < g. This is what keeps a vector's lanes together."""
    factor = common_factor(divisor)
    for coefficient in sorted((abs(c) for m, c in terms_of(x).items() if m), reverse=True):
        factor = math.gcd(factor, coefficient)
        if factor == 1:
            break
        high = _whole_multiples(x, factor)
        if (low := _within_one_period(x - high * factor, factor)) is not None:
            quotient, remainder = _divide(high + low[0], _whole_multiples(divisor, factor))
            return quotient, remainder * factor + low[1]
    return None


def _skewed(x: Index, divisor: Index) -> tuple[Index, Index] | None:
    """(i*(d - 1) + b) // d is i when 0 <= b - i < d. It is found even where it is divided in two steps."""
    offset, whole, period = terms_of(x).get((), 0), recombine(x), divisor
    inner = varying.atom if isinstance(varying := x - offset, Expr) else None
    if isinstance(inner, Operation) and inner.kind == "//":  # (y // a + c) // d is (y + c*a) // (a*d)
        whole, period = inner.left + offset * inner.right, inner.right * divisor
    # Any guess at i is safe, since what it leaves must be proved to lie within one period.
    may_skew = isinstance(period, Expr) or period > 2
    guess = _whole_multiples(whole - terms_of(whole).get((), 0), period - 1) if may_skew else 0
    if (rest := _within_one_period(whole - guess * period, period)) is None:
        return None
    quotient = guess + rest[0]
    return quotient, x - quotient * divisor


def _merge_nested(x: Index, divisor: Index) -> tuple[Index, Index] | None:
    """Write every digit of a number as (y // a) % b, so that equal digits look alike."""
    offset = terms_of(x).get((), 0)
    inner = varying.atom if isinstance(varying := x - offset, Expr) else None
    if not isinstance(inner, Operation):
        return None
    if inner.kind == "//":  # The offset keeps the size of an image flat, however many strided layers it has passed.
        remainder = _operation("%", x, divisor, 0, bounds(divisor)[1] - 1, top=divisor - 1)
        return (inner.left + offset * inner.right) // (inner.right * divisor), remainder
    if inner.kind == "%" and not offset and inner.right % divisor == 0:
        return inner.left // divisor % (inner.right // divisor), inner.left % divisor
    return None


@memoised
def recombine(x: Index) -> Index:
    """(y // d)*d + y % d is y: undo the splitting of an index into digits."""
    for monomial, coefficient in x.ordered if isinstance(x, Expr) else ():
        for position, atom in enumerate(monomial):
            if isinstance(atom, Operation) and atom.kind == "%":
                scale = from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
                high = atom.left // atom.right * atom.right * scale
                if all(terms_of(x).get(m) == c for m, c in terms_of(high).items() if m):
                    return recombine(x - high + (atom.left - Expr({(atom,): 1})) * scale)
    return x


OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // (b or 1),  # Kernels do the same. Only an empty tensor's extent makes a divisor 0.
    "%": lambda a, b: a % (b or 1),
    "min": minimum,
    "max": maximum,
}


def fold(x: Index, leaf: Callable[[Var], Any], operations: Mapping[str, Callable[[Any, Any], Any]] = OPERATIONS) -> Any:
    """Evaluate x with `leaf(variable)` for each variable: integers, expressions or arrays."""
    if not isinstance(x, Expr):
        return x
    total: Any = 0
    for monomial, coefficient in x.terms.items():
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Operation):
                factor = operations[atom.kind](fold(atom.left, leaf, operations), fold(atom.right, leaf, operations))
            else:
                factor = leaf(atom)  # type: ignore[arg-type]
            term = factor if type(term) is int and term == 1 else term * factor
        total = term if type(total) is int and total == 0 else total + term
    return total


def substitute(indices: Iterable[Index], values: Mapping[str, Index]) -> tuple[Index, ...]:
    """Replace variables by name, all at once."""

    def replaced(x: Index) -> Index:
        used = tuple((var.name, values[var.name]) for var in variables(x) if var.name in values)
        return _substituted(x, used) if used else recombine(x)

    return tuple(map(replaced, indices))


@memoised
def _substituted(x: Index, pairs: tuple[tuple[str, Index], ...]) -> Index:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(x).items():
        for part, factor in terms_of(_substituted_in(monomial, pairs)).items():
            total[part] = total.get(part, 0) + coefficient * factor
    return recombine(from_terms(total))


@memoised
def _substituted_in(monomial: Monomial, pairs: tuple[tuple[str, Index], ...]) -> Index:
    """Atoms without any of the variables, as sizes mostly are, stay as they are."""
    values = dict(pairs)

    def inside(x: Index) -> Index:
        return sum(c * _substituted_in(own, pairs) for own, c in terms_of(x).items())

    def replaced(atom: Any) -> Index:
        if not any(var.name in values for var in atom.variables):
            return Expr({(atom,): 1})
        return (
            values[atom.name] if isinstance(atom, Var) else OPERATIONS[atom.kind](inside(atom.left), inside(atom.right))
        )

    return math.prod(map(replaced, monomial))


def to_json(x: Index) -> Any:
    def atom(a: Any) -> list[Any]:
        return ["var", a.name, a.lo, a.hi] if isinstance(a, Var) else [a.kind, to_json(a.left), to_json(a.right)]

    return [[c, *map(atom, monomial)] for monomial, c in x.ordered] if isinstance(x, Expr) else x


def from_json(data: Any) -> Index:
    def atom(kind: str, *parts: Any) -> Any:
        return variable(*parts) if kind == "var" else OPERATIONS[kind](*map(from_json, parts))

    if isinstance(data, int):
        return data
    total: Index = sum(math.prod((atom(*a) for a in atoms), start=c) for c, *atoms in data)
    return total

"""Simplifies sums of minima and maxima, which Slices leave in shapes.

Rolling a vector by 3 joins `L - max(L - 3, 0)` elements to `max(L - 3, 0)`. The first is `min(L, 3)`, and the sum is
`L` again. Both follow from one observation. Every minimum or maximum of `L - 3` and 0, or of `L` and 3, switches sides
at the same point, so a sum of such terms is one polynomial below that point and another above it.
"""

from functools import lru_cache

from compiler.ir.sizes import Atom, Max, Min, Poly, Size, greatest, least, product, rewrite, terms, total, variables


@lru_cache(maxsize=1 << 14)
def simplified(size: Size) -> Size:
    """Returns an equal size in which terms that switch at the same point are merged, wherever that is shorter."""
    if not isinstance(size, Poly):
        return size
    extrema = [atom for monomial, _ in size.terms for atom in monomial if isinstance(atom, Min | Max)]
    for switch in dict.fromkeys(atom.left - atom.right for atom in extrema):
        related = total(product(m) * c for m, c in size.terms if variables(product(m)) <= variables(switch))
        merged = _merged(related, switch)
        if len(str(merged)) < len(str(related)):
            return simplified(size - related + merged)
    return size


def _merged(size: Size, switch: Size) -> Size:
    """Returns `size` as a single minimum or maximum of its values on either side of `switch == 0`, if it is one."""

    def on_side(sign: int) -> Size:
        def chosen(atom: Atom) -> Size:
            if not (isinstance(atom, Min | Max) and atom.left - atom.right in (switch, -switch)):
                return atom
            is_left_greater = atom.left - atom.right == switch * sign
            return atom.left if is_left_greater == isinstance(atom, Max) else atom.right

        return rewrite(size, chosen)

    above, below = on_side(1), on_side(-1)
    if above == below:
        return above
    slope = terms(above - below)[0][1] // terms(switch)[0][1]
    return size if above - below != switch * slope else (greatest if slope > 0 else least)(above, below)

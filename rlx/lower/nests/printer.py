"""A plan as text for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rlx.lower.nests.index import Dynamic, Index, Quotient, Remainder, Variable
from rlx.lower.nests.plan import Check, Choice, Count, Nest, Repeat, Step, Store
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, Negative, Position, Reduce, Scan
from rlx.lower.nests.terms import Buffer, Term, walk


def format_plan(steps: Sequence[Step]) -> str:
    return "\n".join(_Printer().block(steps, ""))


class _Printer:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}

    def name(self, x: Buffer) -> str:
        number = len(self.buffers) if x.space in ("arena", "local") else x.place
        return self.buffers.setdefault(x, f"{x.space}{number}")

    def block(self, steps: Sequence[Step], indent: str) -> Iterator[str]:
        for step in steps:
            head, *rest = self.lines(step)
            yield from (indent + head, *(f"{indent}  {x}" for x in rest))
            for i, block in enumerate(
                step.blocks if isinstance(step, Choice | Repeat | Count) else ()
            ):
                yield from [f"{indent}else:"] * (i * bool(block))
                yield from self.block(block, indent + "  ")

    def lines(self, step: Step) -> list[str]:
        match step:
            case Nest():
                shared, texts = self.terms(step.terms)
                variables = sorted({x for y in step.stores for x in y.lanes}, key=lambda x: x.name)
                ranges = ", ".join(f"{x.name} < {x.size}" for x in variables)
                return [
                    f"nest {ranges or 'once'}:",
                    *shared,
                    *(self.store(x, texts) for x in step.stores),
                ]
            case Count():
                shared, texts = self.terms([step.stop])
                kind = "for" if step.totals is None else "parallel for"
                return [f"{kind} {self.name(step.variable)} < {texts[step.stop]}:", *shared]
            case Choice() | Repeat():
                return [f"{'if' if isinstance(step, Choice) else 'while'} {self.name(step.flag)}:"]
            case Check():
                shared, texts = self.terms([step.failed])
                return [f"give up if {texts[step.failed]}", *shared]
        reads, writes = (", ".join(sorted(map(self.name, x))) for x in (step.reads, step.writes))
        return [f"host step: ({reads}) -> ({writes})"]

    def store(self, x: Store, texts: dict[Term, str]) -> str:
        sign = f"{x.combine.name}=" if x.combine else "="
        return f"{self.place(x, texts)} {sign} {texts[x.value]}{self.mask(x, texts)}"

    def place(self, x: Store | Load, texts: dict[Term, str]) -> str:
        return self.name(x.buffer) + f"[{texts[x.offset]}]" * (x.buffer.length > 1)

    def mask(self, x: Store | Load, texts: dict[Term, str]) -> str:
        return "" if x.mask is TRUE else f" if {texts[x.mask]}"

    def terms(self, roots: Sequence[Term]) -> tuple[list[str], dict[Term, str]]:
        """Lines that name the operations which are used twice, and the text of every term."""
        found, shared, texts = walk(roots), list[str](), dict[Term, str]()
        users = Counter([*roots, *(x for term in found for x in term.operands)])
        for x in found:
            texts[x] = self.text(x, texts)
            if users[x] > 1 and isinstance(x, Apply | Reduce | Scan):
                shared.append(f"t{len(shared)} = {texts[x]}")
                texts[x] = f"t{len(shared) - 1}"
        return shared, texts

    def text(self, x: Term, texts: dict[Term, str]) -> str:
        operands = ", ".join(texts[y] for y in x.operands)
        match x:
            case Literal():
                return str(x.value)
            case Variable():
                return x.name
            case Index():
                parts = [f"{w} * " * (w != 1) + texts[atom] for atom, w in x.weights.items()]
                return " + ".join(parts + [str(x.offset)] * (bool(x.offset) or not parts))
            case Quotient() | Remainder():
                return f"({operands}) {'//' if isinstance(x, Quotient) else '%'} {x.divisor}"
            case Dynamic() | Position():
                return operands
            case Negative():
                return f"{operands} < 0"
            case Load():
                return (
                    self.place(x, texts)
                    if x.mask is TRUE
                    else f"({self.place(x, texts)}{self.mask(x, texts)})"
                )
            case Reduce() | Scan():
                kind = type(x).__name__.lower()
                return (
                    f"{kind} {x.combine.name}({operands} for {x.variable.name} < {x.variable.size})"
                )
        return f"{x.name if isinstance(x, Apply) else 'dot'}({operands})"

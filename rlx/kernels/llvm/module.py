"""A program as one LLVM module: a function for each kernel and each task, and `main`.

Every function returns a status, which is zero unless the call is to end. `support.ll` in the
runtime has the functions that they call, and says what a `%call` holds.
"""

from __future__ import annotations

import functools
import importlib.resources
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlx.kernels.llvm.spelling import stored_name
from rlx.kernels.llvm.writer import UNLIKELY, Writer
from rlx.lower.cpu.assembly import Program
from rlx.lower.nests import statements
from rlx.lower.nests.arena import ALIGNMENT
from rlx.lower.nests.statements import (
    Abandon,
    Assign,
    Draw,
    For,
    Host,
    If,
    Invoke,
    Kernel,
    Poll,
    Share,
    Statement,
    While,
)
from rlx.lower.nests.terms import Buffer

#: The status of a call that has met an `Abandon`.
ABANDONED = 1
#: How much of the stack a function's local buffers may take. The larger ones are in `%scratch`.
MAX_STACK_BYTES = 1 << 15
#: A local buffer this small may come to lie in registers, and is cleared.
MAX_CLEARED_BYTES = 1 << 11

_PREAMBLE = """declare i32 @rlx_share(ptr, ptr, ptr, i64, i1, ptr)
declare i32 @rlx_host(ptr, i64)
declare i32 @rlx_poll(ptr) cold
!0 = !{!"branch_weights", i32 1, i32 100000}"""
#: LLVM is to leave alone a loop that has been written as vectors.
_AS_IT_IS = (
    '!{{!{0}, !{{!"llvm.loop.isvectorized", i32 1}}, !{{!"llvm.loop.unroll.runtime.disable"}}}}'
)

#: For a buffer that is not local: which of a call's arrays it lies in, and from which byte on.
Locate = Callable[[Buffer], tuple[int, int]]


def _on_stack(writer: Writer, buffer: Buffer) -> str:
    """Padding may be read, and to LLVM a branch on what was never written cannot happen."""
    own = writer.allocate(type := f"[{buffer.length} x {stored_name(buffer.element)}]")
    if (size := buffer.length * buffer.element.itemsize) <= MAX_CLEARED_BYTES:
        writer.line(f"call void @llvm.memset(ptr {own}, i8 0, i64 {size}, i1 false)")
    else:  # No instruction at all, which claims to have written it.
        writer.line(f'call void asm "", "=*m"(ptr elementtype({type}) {own})')
    return own


class Module(NamedTuple):
    text: str
    #: The text of each kernel, with its tasks.
    sources: dict[Kernel, str]
    #: The memory that each thread needs.
    scratch_bytes: int


def write_module(program: Program, locate: Locate, *, timed: bool = False) -> Module:
    """If it is `timed`, Python is called before the nth `Invoke` with `-1 - n`, and again after."""
    printer = _Printer(locate, timed)
    writer = Writer(printer.declarations)
    # A kernel's arrays are looked up when it is called. Thousands of addresses that were all live
    # at once would take LLVM quadratic time.
    own = (x for x in statements.every(program.main) if not isinstance(x, Invoke))
    for buffer in dict.fromkeys(x for statement in own for x in statements.own_buffers(statement)):
        writer.pointers[buffer] = printer.address(writer, buffer)
    _Function(printer, writer, 0).block(program.main)
    main = _definition("i32 @main(ptr %call, ptr %scratch, ptr %arrays)", writer)
    parts = _PREAMBLE, *printer.declarations, *printer.sources.values(), main
    return Module("\n\n".join(parts) + "\n", printer.sources, printer.scratch_bytes)


@functools.cache
def _samplers() -> str:
    return importlib.resources.files(__package__).joinpath("samplers.ll").read_text()


def _definition(header: str, writer: Writer, attributes: str = "") -> str:
    lines = f"define {header} nounwind {attributes} {{", "entry:", *writer.entry, *writer.lines
    return "\n".join([*lines, "  ret i32 0", "}"])


def _field(writer: Writer, record: str, number: int) -> str:
    """The address of a word in a record."""
    return writer.let(f"getelementptr i64, ptr {record}, i64 {number}")


class _Printer:
    def __init__(self, locate: Locate, timed: bool) -> None:
        self.locate, self.timed = locate, timed
        self.declarations: dict[str, None] = {}
        self.sources: dict[Kernel, str] = {}
        self.names: dict[Kernel, str] = {}
        self.scratch_bytes = 0
        self.numbers, self.invocations = itertools.count(1), itertools.count()

    def address(self, writer: Writer, buffer: Buffer) -> str:
        """That of a buffer, in the main function."""
        number, start = self.locate(buffer)
        array = writer.let(f"load ptr, ptr {_field(writer, '%arrays', number)}")
        return writer.let(f"getelementptr i8, ptr {array}, i64 {start}")

    def kernel(self, kernel: Kernel) -> str:
        """The name of the function for `kernel`, which is written the first time."""
        if kernel not in self.names:
            name = self.names[kernel] = f"@{kernel.name}{next(self.numbers)}"
            self.sources[kernel] = self.function(
                name, kernel.parameters, [], kernel.body, 0, "noinline"
            )
        return self.names[kernel]

    def function(
        self,
        name: str,
        parameters: Sequence[Buffer],
        variables: Sequence[str],
        body: Sequence[Statement],
        scratch: int,
        attributes: str,
    ) -> str:
        """`scratch` says how many bytes of it the callers are using."""
        writer = Writer(self.declarations)
        writer.pointers = {x: f"%p{i}" for i, x in enumerate(parameters)}
        writer.variables = {x: f"%v{i}" for i, x in enumerate(variables)}
        listed = [
            *(f"ptr noalias {x}" for x in writer.pointers.values()),
            *(f"i64 {x}" for x in writer.variables.values()),
        ]
        function = _Function(self, writer, scratch)
        function.allocate(body)
        function.block(body)
        header = f"internal i32 {name}({', '.join(['ptr %call', 'ptr %scratch', *listed])})"
        return "\n\n".join([_definition(header, writer, attributes), *function.tasks])


class _Function:
    def __init__(self, printer: _Printer, writer: Writer, scratch: int) -> None:
        self.printer, self.writer, self.scratch = printer, writer, scratch
        self.tasks: list[str] = []

    def allocate(self, body: Sequence[Statement]) -> None:
        """Find room for the local buffers, but for those that belong to a task."""
        uses, writer = Counter(statements.mentions(body)), self.writer
        for share in (x for x in statements.every(body) if isinstance(x, Share)):
            inside = Counter(statements.mentions(share.body))
            uses -= Counter({x: count for x, count in inside.items() if count == uses[x]})
        stack = 0
        for buffer in sorted(
            (x for x in uses if x not in writer.pointers), key=lambda x: x.type.nbytes
        ):
            if (stack := stack + buffer.type.nbytes) <= MAX_STACK_BYTES:
                writer.pointers[buffer] = _on_stack(writer, buffer)
            else:
                writer.pointers[buffer] = writer.let(
                    f"getelementptr i8, ptr %scratch, i64 {self.scratch}"
                )
                self.scratch += buffer.type.nbytes + -buffer.type.nbytes % ALIGNMENT
        self.printer.scratch_bytes = max(self.printer.scratch_bytes, self.scratch)

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, x: Statement) -> None:
        writer = self.writer
        match x:
            case Assign():
                writer.assign(x.stores, x.lane)
            case For():
                self._for(x)
            case If():
                test = writer.scalar(x.test)
                labels = [writer.fresh(name) for name in ("then", "else", "after")]
                writer.line(f"br i1 {test}, label %{labels[0]}, label %{labels[1]}")
                for label, arm in zip(labels, (x.body, x.otherwise)):
                    writer.begin(label)
                    self.block(arm)
                    writer.line(f"br label %{labels[2]}")
                writer.begin(labels[2])
            case While():
                head, body, after = map(writer.fresh, ("while", "do", "done"))
                writer.line(f"br label %{head}")
                writer.begin(head)
                writer.line(f"br i1 {writer.scalar(x.test)}, label %{body}, label %{after}")
                writer.begin(body)
                self.block(x.body)
                writer.line(f"br label %{head}")
                writer.begin(after)
            case Share():
                self._share(x)
            case Abandon():
                self._leave_if(writer.scalar(x.test), str(ABANDONED))
            case Poll():
                if "  %due = load ptr, ptr %call" not in writer.entry:
                    writer.entry.append("  %due = load ptr, ptr %call")
                due = writer.let("load atomic i32, ptr %due monotonic, align 4")
                with writer.only_if(writer.let(f"icmp ne i32 {due}, 0"), UNLIKELY):
                    self._call("@rlx_poll")
            case Host():
                self._call("@rlx_host", f"i64 {x.number}")
            case Draw():
                self._draw(x)
            case Invoke():
                marks = [Host(-1 - next(self.printer.invocations))] * self.printer.timed
                self.block(marks)
                pointers = [f"ptr {self.printer.address(writer, y)}" for y in x.arguments]
                self._call(self.printer.kernel(x.kernel), "ptr %scratch", *pointers)
                self.block(marks)

    def _draw(self, draw: Draw) -> None:
        writer, type = self.writer, stored_name(draw.result.element)
        self.printer.declarations[_samplers()] = None
        address, *values = map(writer.scalar, draw.operands)
        types = (stored_name(x.dtype) for x in draw.operands[1:])
        listed = [
            f"ptr {writer.let(f'inttoptr i64 {address} to ptr')}",
            *map("{} {}".format, types, values),
        ]
        drawn = writer.let(f"call {type} @{draw.symbol}({', '.join(listed)})")
        writer.line(f"store {type} {drawn}, ptr {writer.pointers[draw.result]}, align 1")

    def _for(self, loop: For) -> None:
        writer, hint = self.writer, ""
        if any(isinstance(x, Assign) and x.lane for x in statements.every(loop.body)):
            number = next(self.printer.numbers)
            self.printer.declarations[f"!{number} = distinct {_AS_IT_IS.format(number)}"] = None
            hint = f"!llvm.loop !{number}"
        before = writer.variables
        with writer.counting(writer.scalar(loop.start), writer.scalar(loop.stop), hint) as counter:
            writer.variables = before | {loop.variable.name: counter}
            self.block(loop.body)
        writer.variables = before

    def _call(self, function: str, *arguments: str) -> None:
        status = self.writer.let(f"call i32 {function}({', '.join(['ptr %call', *arguments])})")
        self._leave_if(self.writer.let(f"icmp ne i32 {status}, 0"), status)

    def _leave_if(self, test: str, status: str) -> None:
        leave, stay = map(self.writer.fresh, ("leave", "stay"))
        self.writer.line(f"br i1 {test}, label %{leave}, label %{stay}, {UNLIKELY}")
        self.writer.begin(leave)
        self.writer.line(f"ret i32 {status}")
        self.writer.begin(stay)

    def _share(self, share: Share) -> None:
        """A task gets the buffers and the variables around it through a record in memory."""
        writer, name = self.writer, f"@task{next(self.printer.numbers)}"
        used = [x for x in dict.fromkeys(statements.mentions(share.body)) if x in writer.pointers]
        changed, fields = statements.written(share.body), []
        for buffer in used:
            pointer, type = writer.pointers[buffer], stored_name(buffer.element)
            if buffer.length == 1 and buffer not in changed:
                # Handing out a scalar's own address would keep it out of a register.
                value, pointer = (
                    writer.let(f"load {type}, ptr {pointer}, align 1"),
                    writer.allocate(type),
                )
                writer.line(f"store {type} {value}, ptr {pointer}")
            fields.append(("ptr", pointer))
        fields += [("i64", x) for x in writer.variables.values()]
        record, unpack, unpacked = writer.allocate(f"[{len(fields)} x i64]"), Writer({}), []
        for i, (type, value) in enumerate(fields):
            writer.line(f"store {type} {value}, ptr {_field(writer, record, i)}")
            unpacked.append(
                f"{type} " + unpack.let(f"load {type}, ptr {_field(unpack, '%record', i)}")
            )
        _Function(self.printer, unpack, 0)._call(
            f"{name}.body", "ptr %scratch", *unpacked, "i64 %task"
        )
        variables = [*writer.variables, share.variable.name]
        self.tasks += [
            _definition(
                f"internal i32 {name}(ptr %call, ptr %scratch, ptr %record, i64 %task)", unpack
            ),
            self.printer.function(
                f"{name}.body", used, variables, share.body, self.scratch, "alwaysinline"
            ),
        ]
        how_many = f"i64 {writer.scalar(share.stop)}", f"i1 {writer.scalar(share.pays)}"
        self._call("@rlx_share", f"ptr {name}", f"ptr {record}", *how_many, "ptr %scratch")

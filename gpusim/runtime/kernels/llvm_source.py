"""This module prints a program as LLVM assembly. Each operation is a vector that serves a tile of clusters."""

import struct

import torch

from gpusim.runtime.kernels.ir import COMPARISONS, FUNCTIONS, TILES, Loop, Memory, Op, Program, Row

PADDING = 80  # Stores are half as fast when rows lie a power of two apart, so these columns can follow each row.

_SCALARS = {torch.bool: "i1", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}
_SCALARS |= {torch.float32: "float", torch.float64: "double"}
_SIGNED = {"div": "sdiv", "rem": "srem", "shr": "ashr"}
_PREFETCH_TO_WRITE = (("i32", "1"), ("i32", "3"), ("i32", "1"))
_HEADER = ("clusters", "steps", "period", "scratch", "thread_number", "thread_count")  # The tensors' addresses follow.
# A thread takes a run of tiles. The last tile overlaps the one before it, so that every tile is whole.
_KERNEL = """
define i32 @kernel(ptr %launch) nounwind "min-legal-vector-width"="512" {{
entry:
{header}
  %is_alone = icmp eq i64 %thread_number, 0
  br i1 %is_alone, label %start, label %team
team:
  %number_function = inttoptr i64 %thread_number to ptr
  %count_function = inttoptr i64 %thread_count to ptr
  %number = call i32 %number_function()
  %count = call i32 %count_function()
  %wide_number = zext i32 %number to i64
  %wide_count = zext i32 %count to i64
  br label %start
start:
  %thread = phi i64 [0, %entry], [%wide_number, %team]
  %threads = phi i64 [1, %entry], [%wide_count, %team]
  %scratch_offset = mul i64 %thread, {scratch_bytes}
  %scratch_address = add i64 %scratch, %scratch_offset
  %own_scratch = inttoptr i64 %scratch_address to ptr
  %width = add i64 %period, {last_lane}
  %padded_row = add i64 %clusters, {padding}
  %last_first = sub i64 %clusters, {lanes}
  %padded = add i64 %clusters, {last_lane}
  %tiles = udiv i64 %padded, {lanes}
  %tiles_before = mul i64 %tiles, %thread
  %tiles_through = add i64 %tiles_before, %tiles
  %begin = udiv i64 %tiles_before, %threads
  %end = udiv i64 %tiles_through, %threads
  br label %check
check:
  %tile = phi i64 [%begin, %start], [%next_tile, %next]
  %goes_on = icmp ult i64 %tile, %end
  br i1 %goes_on, label %body, label %done
body:
  %whole_first = mul i64 %tile, {lanes}
  %overlaps = icmp ugt i64 %whole_first, %last_first
  %first = select i1 %overlaps, i64 %last_first, i64 %whole_first
  %is_first_tile = icmp eq i64 %tile, 0
  %column = urem i64 %first, %period
{body}
  br label %next
next:
  %next_tile = add i64 %tile, 1
  br label %check
done:
  {fence}
  ret i32 0
}}
!0 = !{{i32 1}}
"""


def source(program: Program, lanes: int, first_padded: int | None, streams: bool) -> str:
    """Print the program. Tensors from `first_padded` on have padded rows, and with `streams` they bypass the cache."""
    return _Printer(program, lanes, first_padded, streams).text()


class _Printer:
    def __init__(self, program: Program, lanes: int, first_padded: int | None, streams: bool) -> None:
        self.program, self.lanes, self.first_padded, self.streams = program, lanes, first_padded, streams
        self.lines: list[str] = []
        self.names: dict[Op | Loop, str] = {TILES: "%tile"}
        self.declarations: dict[str, None] = {}
        self.counters = 0

    def text(self) -> str:
        program, lanes = self.program, self.lanes
        common = _common_to_all_tiles(program.body)
        self.block(list(common))
        count = len(self.lines)
        self.block([each for each in program.body if each not in common])
        before, body, self.lines = self.lines[:count], self.lines[count:], ["%discarded = alloca i64"]
        for place, name in enumerate((*_HEADER, *(f"tensor{place}" for place in range(program.tensors)))):
            self.lines.append(f"%{name}.at = getelementptr i64, ptr %launch, i64 {place}")
            self.lines.append(f"%{name} = load {'i64' if name in _HEADER else 'ptr'}, ptr %{name}.at")
        self.lines += [f"%variable{place} = alloca {self.vector(each)}" for place, each in enumerate(program.variables)]
        for place in (each.place for each in program.swapped):
            self.lines += [f"%offset{place} = alloca i64", f"store i64 {place * lanes}, ptr %offset{place}"]
        self.lines += [f"%counter{place} = alloca i64" for place in range(self.counters)]
        return "\n".join(self.declarations) + _KERNEL.format(
            header="\n".join(self.lines + before),
            body="\n".join(body),
            lanes=lanes,
            padding=PADDING,
            last_lane=lanes - 1,
            scratch_bytes=program.scratch_bytes * lanes,
            fence="fence seq_cst" * self.streams,
        )

    def let(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def vector(self, dtype: torch.dtype) -> str:
        return f"<{self.lanes} x {_SCALARS[dtype]}>"

    def typed(self, op: Op) -> str:
        return f"{self.vector(op.dtype)} {self.names[op]}"

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        return f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"

    def suffix(self, dtype: torch.dtype) -> str:
        return f"v{self.lanes}{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"

    def splat(self, element: str, value: str) -> str:
        vector = f"<{self.lanes} x {element}>"
        one = self.let(f"insertelement {vector} poison, {element} {value}, i32 0")
        return f"shufflevector {vector} {one}, {vector} poison, <{self.lanes} x i32> zeroinitializer"

    def block(self, statements: list[Op | Loop]) -> None:
        for each in statements:
            if isinstance(each, Loop):
                self.loop(each)
            elif each.name == "store":
                self.store(each)
            elif each.name == "swap":
                cells = [f"%offset{memory.place}" for memory in each.detail]
                offsets = [self.let(f"load i64, ptr {cell}") for cell in reversed(cells)]
                self.lines += [f"store i64 {offset}, ptr {cell}" for offset, cell in zip(offsets, cells, strict=True)]
            elif each.name == "constant":
                is_float = each.dtype.is_floating_point
                value = f"0x{struct.pack('>d', float.fromhex(each.detail)).hex()}" if is_float else each.detail
                self.names[each] = f"splat ({_SCALARS[each.dtype]} {value})"
            else:
                self.names[each] = self.load(each) if each.name == "load" else self.let(self.expression(each))

    def loop(self, loop: Loop) -> None:
        label, counter, self.counters = f"loop{self.counters}", f"%counter{self.counters}", self.counters + 1
        self.lines += [f"store i64 0, ptr {counter}", f"br label %{label}", f"{label}:"]
        self.names[loop] = self.let(f"load i64, ptr {counter}")
        self.block(loop.body)
        following = self.let(f"add nsw i64 {self.names[loop]}, 1")
        goes_on = self.let(f"icmp slt i64 {following}, {loop.count or '%steps'}")
        self.lines += [f"store i64 {following}, ptr {counter}", f"br i1 {goes_on}, label %{label}, label %{label}.end"]
        self.lines.append(f"{label}.end:")

    def expression(self, op: Op) -> str:
        name, first, result = op.name, op.args[0], self.vector(op.dtype)
        is_float = first.dtype.is_floating_point
        if name in FUNCTIONS:
            return self.call(
                result, f"{name}.{self.suffix(op.dtype)}", *((result, self.names[each]) for each in op.args)
            )
        if name == "select":
            return f"select {', '.join(map(self.typed, op.args))}"
        if name == "total":
            arguments = (_SCALARS[op.dtype], "-0.0"), (result, self.names[first])
            call = self.call(_SCALARS[op.dtype], f"vector.reduce.fadd.{self.suffix(op.dtype)}", *arguments)
            return self.splat(_SCALARS[op.dtype], self.let(call.replace("call", "call reassoc")))
        if name == "neg":
            return f"fneg {self.typed(first)}"
        if name in ("cast", "bitcast"):
            how = "bitcast" if name == "bitcast" else _conversion(first.dtype, op.dtype)
            text = f"{how} {self.typed(first)} to {result}"
            return f"freeze {result} {self.let(text)}" if how == "fptosi" else text  # A NaN would be undefined.
        if name in COMPARISONS:
            float_order, integer_order = "u" if name == "ne" else "o", "" if name in ("eq", "ne") else "s"
            name = f"fcmp {float_order}{name}" if is_float else f"icmp {integer_order}{name}"
        else:
            name = f"f{name}" if is_float else _SIGNED.get(name, name)
        return f"{name} {self.typed(first)}, {self.names[op.args[1]]}"

    def is_padded(self, memory: Memory) -> bool:
        return self.first_padded is not None and memory.space == "clusters" and memory.place >= self.first_padded

    def address(self, memory: Memory, row: Row, own_row: tuple[Op, ...]) -> str:
        """Return the address of the tile's row, or a vector of addresses if `own_row` is given."""
        if memory.space == "variable":
            return f"%variable{memory.place}"
        element, number, start = _stored(memory.dtype), str(row.offset), f"%tensor{memory.place}"
        for loop, factor in row.terms:
            number = self.let(f"add nsw i64 {number}, {self.let(f'mul nsw i64 {self.names[loop]}, {factor}')}")
        if memory.space == "scratch":
            is_swapped = memory in self.program.swapped
            offset = self.let(f"load i64, ptr %offset{memory.place}") if is_swapped else memory.place * self.lanes
            start = self.let(f"getelementptr i8, ptr %own_scratch, i64 {offset}")
        layouts = {"clusters": ("%clusters", "%first"), "inputs": ("%width", "%column"), "scratch": (self.lanes, 0)}
        stride, column = ("%padded_row", "%first") if self.is_padded(memory) else layouts.get(memory.space, (1, 0))
        start = self.let(f"getelementptr {element}, ptr {start}, i64 {self.let(f'mul nsw i64 {number}, {stride}')}")
        start = self.let(f"getelementptr {element}, ptr {start}, i64 {column}")
        if not own_row:
            return start
        indices, offsets = self.vector(torch.int32), self.names[own_row[0]]
        if memory.space == "scratch":
            offsets = self.let(f"mul nsw {indices} {offsets}, splat (i32 {self.lanes})")
            offsets = self.let(f"add nsw {indices} {offsets}, <{', '.join(f'i32 {n}' for n in range(self.lanes))}>")
        return self.let(f"getelementptr {element}, ptr {start}, {indices} {offsets}")

    def load(self, op: Op) -> str:
        (memory, row), lanes = op.detail, self.lanes
        address, element = self.address(memory, row, op.args), _stored(op.dtype)
        vector = f"<{lanes} x {element}>"
        if memory.space == "variable":
            return self.let(f"load {self.vector(op.dtype)}, ptr {address}")
        if op.args:
            arguments = (*self.scattered(address), (vector, "poison"))
            value = self.let(self.call(vector, f"masked.gather.{self.suffix(op.dtype)}.v{lanes}p0", *arguments))
        elif memory.space in ("shared", "element"):
            value = self.let(self.splat(element, self.let(f"load {element}, ptr {address}")))
        else:
            value = self.let(f"load {vector}, ptr {address}, align 1")
        return self.let(f"icmp ne {vector} {value}, zeroinitializer") if op.dtype == torch.bool else value

    def store(self, op: Op) -> None:
        (memory, row), (source, *own_row), lanes = op.detail, op.args, self.lanes
        address, element = self.address(memory, row, tuple(own_row)), _stored(op.dtype)
        vector, value = f"<{lanes} x {element}>", self.names[source]
        if memory.space == "variable":
            self.lines.append(f"store {self.typed(source)}, ptr {address}")
            return
        value = self.let(f"zext {self.typed(source)} to {vector}") if op.dtype == torch.bool else value
        if own_row:
            name = f"masked.scatter.{self.suffix(op.dtype)}.v{lanes}p0"
            self.lines.append(self.call("void", name, (vector, value), *self.scattered(address)))
        elif memory.space in ("shared", "element"):
            if memory.space == "shared":  # If every tile wrote it, the threads would fight over its line of the cache.
                address = self.let(f"select i1 %is_first_tile, ptr {address}, ptr %discarded")
            self.lines.append(f"store {element} {self.let(f'extractelement {vector} {value}, i32 0')}, ptr {address}")
        elif self.streams and self.is_padded(memory) and op.dtype.itemsize >= 4:
            self.lines.append(f"store {vector} {value}, ptr {address}, align 64, !nontemporal !0")
        else:
            self.lines.append(f"store {vector} {value}, ptr {address}, align 1")
            if self.is_padded(memory) and row.terms:  # The hardware cannot foresee the next tile's writes to many rows.
                following = self.let(f"getelementptr {vector}, ptr {address}, i64 1")
                self.lines.append(self.call("void", "prefetch.p0", ("ptr", following), *_PREFETCH_TO_WRITE))

    def scattered(self, addresses: str) -> tuple[tuple[str, str], ...]:
        return (f"<{self.lanes} x ptr>", addresses), ("i32", "1"), (self.vector(torch.bool), "splat (i1 1)")


def _common_to_all_tiles(statements: list[Op | Loop]) -> dict[Op | Loop, None]:
    """Return the operations on shared numbers alone. LLVM cannot hoist them, as a store might change their inputs."""
    common: dict[Op | Loop, None] = {}
    for op in statements:
        if isinstance(op, Loop) or op.name == "store" or (op.name == "load" and op.detail[0].space != "shared"):
            continue
        if all(each in common for each in op.args):
            common[op] = None
    return common


def _stored(dtype: torch.dtype) -> str:
    return "i8" if dtype == torch.bool else _SCALARS[dtype]


def _conversion(source: torch.dtype, target: torch.dtype) -> str:
    widens = target.itemsize > source.itemsize
    if source.is_floating_point:
        return ("fpext" if widens else "fptrunc") if target.is_floating_point else "fptosi"
    if target.is_floating_point:
        return "uitofp" if source == torch.bool else "sitofp"
    return "zext" if source == torch.bool else "sext" if widens else "trunc"

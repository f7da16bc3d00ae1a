"""Writes a parsed Program as one C file."""

from __future__ import annotations

from collections.abc import Iterable

import arithmetic
import control
import memory
from frame import Frame, Names, Op, align_up, lay_out
from syntax import (
    TYPE_BITS,
    AddressByte,
    Function,
    Instruction,
    Label,
    Number,
    Program,
    Unsupported,
    Variable,
)
from values import c_type, literal_bits

_HANDLERS = arithmetic.HANDLERS | memory.HANDLERS | control.HANDLERS
_LOCAL_ALIGNMENT = 64  # SIM_LOCAL_ALIGNMENT
_RECURSION_LOCAL_BYTES = 16 << 10


def emit(program: Program) -> str:
    names = Names()
    kernels = [
        s
        for s in program.symbols()
        if isinstance(s, Function) and s.is_kernel and s.body is not None
    ]
    for symbol in (*kernels, *filter(_is_global, program.symbols())):
        assert not isinstance(symbol, Label)
        names.of(symbol)

    # Translating one symbol numbers those it uses, so only what is reachable gets translated.
    frames: dict[Function, Frame] = {}
    variables: list[Variable] = []
    declarations: list[str] = []
    definitions: list[str] = []
    relocations: list[str] = []
    while pending := list(names.numbers)[len(declarations) :]:
        for symbol in pending:
            if isinstance(symbol, Function):
                frames[symbol] = Frame(symbol, names)
                declarations.append(f"static sim_function {names.of(symbol)};")
                definitions.append(_function(frames[symbol]))
            elif isinstance(symbol, Variable):
                variables.append(symbol)
                declarations.append(_global(symbol, names, relocations))

    return "\n".join(
        [
            '#include "runtime.h"',
            *declarations,
            *definitions,
            "__attribute__((constructor)) static void relocate(void) {",
            *relocations,
            "}",
            *(_launcher(kernel, frames, names) for kernel in kernels),
            _tables(kernels, variables, names),
        ]
    )


def _is_global(symbol: object) -> bool:
    return isinstance(symbol, Variable) and symbol.space != "shared" and symbol.linkage != ".extern"


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def _global(variable: Variable, names: Names, relocations: list[str]) -> str:
    """A global's definition. Addresses in its initialiser are left to `relocations`."""
    name, width = names.of(variable), TYPE_BITS[variable.type] // 8
    data = bytearray()
    for value in variable.values:
        bits = 0
        if isinstance(value, Number):
            bits = literal_bits(value, variable.type)
        else:
            target, shift = (
                (value.symbol, value.shift) if isinstance(value, AddressByte) else (value, 0)
            )
            symbol = variable.scope and variable.scope.find(target.text)
            if not isinstance(symbol, Variable | Function):
                raise Unsupported(
                    f"unknown name {target.text} in the initialiser of {variable.name}"
                )
            address = f"({names.address(symbol)} + {target.offset}ll) >> {shift}"
            relocations.append(f"*(u{width * 8} *)({name} + {len(data)}) = {address};")
        data += bits.to_bytes(width, "little")
    text = "".join(f"\\{byte:o}" for byte in data.rstrip(b"\0"))
    alignment = max(variable.align, 16)
    return f'static _Alignas({alignment}) u8 {name}[{max(variable.size, 1)}] = "{text}";'


def _statement(instruction: Instruction, frame: Frame) -> str:
    op = Op(instruction, frame)
    problem = f"unsupported instruction {instruction.opcode} in {frame.function.name}"
    if op.name not in _HANDLERS:
        raise Unsupported(problem)
    try:
        code = _HANDLERS[op.name](op)
        if instruction.guard:
            code = f"if ({op.read(instruction.guard, 'pred')}) {{ {code} }}"
    except Unsupported as error:
        raise Unsupported(f"{problem}: {error}") from None
    except (LookupError, ValueError):  # operands or types in a form that the handler does not know
        raise Unsupported(problem) from None
    if op.unused:
        raise Unsupported(f"{problem}: modifier .{min(op.unused)}")
    return code


def _function(frame: Frame) -> str:
    function = frame.function
    body = []
    for item in function.body or ():
        if isinstance(item, Label):
            frame.products.clear()  # other paths lead here
        body.append(f"{frame.id(item)}:;" if isinstance(item, Label) else _statement(item, frame))
    lines = [f"static void {frame.names.of(function)}(struct sim_thread *t, u8 **args) {{"]
    lines.append("SIM_PROLOGUE;" if function.is_kernel else "SIM_PROLOGUE; sim_check_stack(t);")
    for symbol, name in frame.ids.items():
        if isinstance(symbol, Variable) and symbol.space == "reg":
            lines.append(f"{c_type(symbol.type)} {name} = 0;")
        elif isinstance(symbol, Variable):
            lines.append(f"_Alignas(16) u8 {name}[{symbol.size}];")
    epilogue = ""
    if frame.locals:
        size = align_up(frame.local_bytes, _LOCAL_ALIGNMENT)
        lines.append(f"u8 *locals = sim_push_locals(t, {size});")
        epilogue = f"t->local_used -= {size};"
    for variable, offset in frame.locals.items():
        if variable in function.params:
            lines.append(
                f"__builtin_memcpy(locals + {offset}, {frame.param(variable)}, {variable.size});"
            )
    return "\n".join([*lines, *body, f"done:; {epilogue} }}"])


def _reachable(kernel: Function, frames: dict[Function, Frame], names: Names) -> list[Frame]:
    found = [frames[kernel]]
    for frame in found:
        callees = {**frame.callees, **(names.address_taken if frame.calls_indirectly else {})}
        found += [frames[callee] for callee in callees if frames[callee] not in found]
    return found


def _stack_bytes(frame: Frame) -> int:
    """An upper bound on the size of a function's C stack frame."""
    return sum(align_up(s.size, 16) for s in frame.ids if isinstance(s, Variable))


def _launcher(kernel: Function, frames: dict[Function, Frame], names: Names) -> str:
    """The kernel's sim_plan, and the function that runs it."""
    reachable = _reachable(kernel, frames, names)
    shared = {variable: None for frame in reachable for variable in frame.shared}
    offsets, static_bytes = lay_out(variable for variable in shared if variable.size)
    dynamic_offset = align_up(static_bytes, max([16, *(v.align for v in shared if not v.size)]))
    local_bytes = sum(align_up(frame.local_bytes, _LOCAL_ALIGNMENT) for frame in reachable)
    if any(frame.callees or frame.calls_indirectly for frame in reachable[1:]):
        local_bytes += _RECURSION_LOCAL_BYTES
    name = names.of(kernel)
    plan = {
        "name": f'"{kernel.name}"',
        "body": name,
        "param_bytes": lay_out(kernel.params)[1],
        "shared_offsets": "(const u32[])"
        + _list(offsets.get(v, dynamic_offset) for v in names.shared),
        "static_shared_bytes": static_bytes,
        "dynamic_shared_offset": dynamic_offset,
        "local_bytes": local_bytes,
        "stack_bytes": sum(map(_stack_bytes, reachable)),
        "needs_fibers": int(any(frame.needs_fibers for frame in reachable)),
    }
    return (
        f"enum {{ {name}_shared_bytes = {static_bytes} }};\n"
        f"static const struct sim_plan {name}_plan = "
        f"{_list(f'.{k} = {v}' for k, v in plan.items())};\n"
        f"static int {name}_run(struct sim_launch *launch) "
        f"{{ return sim_run(&{name}_plan, launch); }}"
    )


def _tables(kernels: list[Function], variables: list[Variable], names: Names) -> str:
    kernel_rows = [
        _list(
            [
                f'"{kernel.name}"',
                len(kernel.params),
                f"(const u32[]){_list(lay_out(kernel.params)[0].values())}",
                f"(const u32[]){_list(param.size for param in kernel.params)}",
                f"{names.of(kernel)}_shared_bytes",
                kernel.max_threads,
                f"{names.of(kernel)}_run",
            ]
        )
        for kernel in kernels
    ]
    global_rows = [_list([f'"{v.name}"', names.of(v), v.size]) for v in variables]
    callee_rows = [
        _list([names.of(f), control.signature([v.size for v in (*f.results, *f.params)])])
        for f in names.address_taken
        if not f.is_kernel
    ]
    return (
        f"static const struct sim_kernel kernels[] = {_list(kernel_rows)};\n"
        f"static const struct sim_global globals[] = {_list(global_rows)};\n"
        f"const struct sim_callable sim_callables[] = {_list([*callee_rows, '{0}'])};\n"
        '__attribute__((visibility("default"))) const struct sim_module_table sim_module ='
        f" {{{len(kernels)}, {len(variables)}, kernels, globals}};\n"
    )

"""Maps the names that one PTX function uses onto C."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Label,
    Name,
    Number,
    Operand,
    Symbol,
    Unsupported,
    Variable,
)
from values import c_type, literal, reinterpret

_SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"{source}[{index}]"
        for name, source in {
            "tid": "t->tid",
            "ntid": "t->block->ntid",
            "ctaid": "t->block->ctaid",
            "nctaid": "t->block->nctaid",
        }.items()
        for index, axis in enumerate("xyz")
    },
    "%laneid": "(t->index & 31)",
    "%warpid": "(t->index >> 5)",
    "%nwarpid": "64",
    "%smid": "0",
    "%nsmid": "1",
    "%gridid": "0",
    "%lanemask_eq": "(1u << (t->index & 31))",
    "%lanemask_lt": "((1u << (t->index & 31)) - 1)",
    "%lanemask_le": "((2u << (t->index & 31)) - 1)",
    "%lanemask_gt": "(-(2u << (t->index & 31)))",
    "%lanemask_ge": "(-(1u << (t->index & 31)))",
    "%clock": "sim_clock(t)",
    "%clock64": "sim_clock(t)",
    "%clock_hi": "(sim_clock(t) >> 32)",
    "%globaltimer": "sim_clock(t)",
    "%globaltimer_lo": "sim_clock(t)",
    "%globaltimer_hi": "(sim_clock(t) >> 32)",
    "%dynamic_smem_size": "t->block->dynamic_shared_bytes",
    "%total_smem_size": "t->block->shared_bytes",
}
ROUNDINGS = {"rn": "SIM_RN", "rz": "SIM_RZ", "rm": "SIM_RM", "rp": "SIM_RP"}


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def lay_out(variables: Iterable[Variable]) -> tuple[dict[Variable, int], int]:
    """Each variable's offset when they are placed in order, and their total size."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable] = align_up(end, variable.align)
        end = offsets[variable] + variable.size
    return offsets, end


@dataclass
class Names:
    """Module-wide numbering of functions, globals and shared variables."""

    numbers: dict[Symbol, int] = field(default_factory=dict)
    shared: dict[Variable, int] = field(default_factory=dict)
    address_taken: dict[Function, None] = field(default_factory=dict)

    def of(self, symbol: Variable | Function) -> str:
        undefined = (
            symbol.body is None if isinstance(symbol, Function) else symbol.linkage == ".extern"
        )
        if undefined:
            raise Unsupported(f"undefined symbol {symbol.name}")
        prefix = "function" if isinstance(symbol, Function) else "global"
        return f"{prefix}{self.numbers.setdefault(symbol, len(self.numbers))}"

    def address(self, symbol: Variable | Function) -> str:
        if isinstance(symbol, Function):
            self.address_taken[symbol] = None
        return f"(u64){self.of(symbol)}"


class Frame:
    """What a function's instructions have used so far."""

    def __init__(self, function: Function, names: Names) -> None:
        self.function = function
        self.names = names
        self.ids: dict[Symbol, str] = {}
        self.arguments = [*function.results, *function.params]
        self.kernel_offsets = lay_out(function.params)[0] if function.is_kernel else {}
        self.locals: dict[Variable, int] = {}  # offsets in the thread's local memory
        self.local_bytes = 0
        self.shared: dict[Variable, None] = {}
        self.callees: dict[Function, None] = {}
        self.calls_indirectly = False
        self.needs_fibers = False
        self.sites = 0
        #: The registers that hold a product which may be fused, and C variables with its factors.
        self.products: dict[Symbol, tuple[str, str]] = {}

    def id(self, symbol: Symbol) -> str:
        return self.ids.setdefault(symbol, f"v{len(self.ids)}")

    def param(self, variable: Variable) -> str:
        """A pointer to a parameter's bytes."""
        if variable in self.kernel_offsets:
            return f"(params + {self.kernel_offsets[variable]})"
        if variable in self.arguments:
            return f"args[{self.arguments.index(variable)}]"
        return self.id(variable)

    def address_of(self, symbol: Variable | Function) -> str:
        """A symbol's address in its own space: an offset if shared, else a host address."""
        if isinstance(symbol, Function) or symbol.space in ("global", "const"):
            return self.names.address(symbol)
        if symbol.space == "shared":
            self.shared[symbol] = None
            index = self.names.shared.setdefault(symbol, len(self.names.shared))
            return f"(u64)t->block->shared_offsets[{index}]"
        if symbol in self.kernel_offsets:
            return f"(u64){self.param(symbol)}"
        if symbol not in self.locals:  # includes a device function's parameter, copied on entry
            self.locals[symbol] = align_up(self.local_bytes, symbol.align)
            self.local_bytes = self.locals[symbol] + symbol.size
        return f"(u64)(locals + {self.locals[symbol]})"


class Op:
    """One instruction being translated. Modifiers are consumed as they are asked about."""

    def __init__(self, instruction: Instruction, frame: Frame) -> None:
        self.frame = frame
        self.scope = instruction.scope
        self.operands = instruction.operands
        self.is_guarded = instruction.guard is not None
        self.name, *words = instruction.opcode.split(".")
        self.types = [word for word in words if word in TYPE_BITS]
        self.modifiers = [word for word in words if word not in TYPE_BITS]
        self.unused = set(self.modifiers)

    @property
    def type(self) -> str:
        return self.types[0]

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.type]

    def pick(self, *choices: str) -> str:
        """The first modifier that is one of the choices, or ''."""
        found = [word for word in self.modifiers if word in choices]
        self.unused.difference_update(found)
        return found[0] if found else ""

    def has(self, modifier: str) -> bool:
        return bool(self.pick(modifier))

    def rounding(self) -> str:
        return ROUNDINGS[self.pick(*ROUNDINGS) or "rn"]

    def symbol(self, name: str) -> Symbol:
        symbol = self.scope.find(name)
        if symbol is None:
            raise Unsupported(f"unknown name {name}")
        return symbol

    def named(self, operand: Operand) -> Symbol:
        if not isinstance(operand, Name):
            raise Unsupported("expected a name")
        return self.symbol(operand.text)

    def label(self, operand: Operand) -> str:
        symbol = self.named(operand)
        if not isinstance(symbol, Label):
            raise Unsupported("expected a label")
        return self.frame.id(symbol)

    def items(self, index: int) -> tuple[Operand, ...]:
        operand = self.operands[index]
        return operand.items if isinstance(operand, Group) else (operand,)

    def read(self, operand: Operand | int, type_: str = "") -> str:
        """An operand, or the operand at an index, in the C type that stores `type_`."""
        operand = self.operands[operand] if isinstance(operand, int) else operand
        type_ = type_ or self.type
        target = c_type(type_)
        if isinstance(operand, Number):
            return literal(operand, type_)
        if isinstance(operand, Group):
            width = TYPE_BITS[type_] // len(operand.items)
            parts = [
                f"(u64){self.read(item, f'b{width}')} << {index * width}"
                for index, item in enumerate(operand.items)
            ]
            return reinterpret(f"({' | '.join(parts)})", "u64", target)
        if isinstance(operand, Name) and operand.text in _SPECIAL_REGISTERS:
            return reinterpret(f"((u64){_SPECIAL_REGISTERS[operand.text]})", "u64", target)
        symbol = self.named(operand)
        assert isinstance(operand, Name)
        if isinstance(symbol, Label):
            raise Unsupported("a label is not a value")
        if isinstance(symbol, Variable) and symbol.space == "reg":
            value = reinterpret(self.frame.id(symbol), c_type(symbol.type), target)
        else:
            value = reinterpret(self.frame.address_of(symbol), "u64", target)
        if operand.offset:
            value = f"(({target})({value} + {operand.offset}ll))"
        return f"(!{value})" if operand.negated else value

    def sources(self, type_: str = "") -> list[str]:
        return [self.read(operand, type_) for operand in self.operands[1:]]

    def write(self, value: str, type_: str = "", operand: Operand | None = None) -> str:
        """A statement that stores a value of `type_`, by default in the first operand."""
        operand = operand or self.operands[0]
        type_ = type_ or self.type
        source = c_type(type_)
        value = f"({source})({value})"
        if isinstance(operand, Group):
            width = TYPE_BITS[type_] // len(operand.items)
            parts = [
                self.write(f"whole >> {index * width}", f"b{width}", item)
                for index, item in enumerate(operand.items)
            ]
            return f"{{ u64 whole = {reinterpret(value, source, 'u64')}; {' '.join(parts)} }}"
        if operand == Name("_"):
            return f"(void){value};"
        symbol = self.named(operand)
        if not isinstance(symbol, Variable) or symbol.space != "reg":
            raise Unsupported("the destination is not a register")
        self.frame.products.pop(symbol, None)
        return f"{self.frame.id(symbol)} = {reinterpret(value, source, c_type(symbol.type))};"

    def pointer(self, index: int, space: str, size: int) -> str:
        """A checked host pointer to the `size` bytes that an address operand names."""
        operand = self.operands[index]
        if not isinstance(operand, Address):
            raise Unsupported("expected an address")
        base = "0"
        if operand.base:
            symbol = self.symbol(operand.base)
            if isinstance(symbol, Variable) and symbol.space == "param":
                if not 0 <= operand.offset <= symbol.size - size:
                    raise Unsupported(f"access outside {symbol.name}")
                return f"({self.frame.param(symbol)} + {operand.offset})"
            if isinstance(symbol, Variable) and symbol.space != "reg":
                space = symbol.space
            base = self.read(Name(operand.base), "u64")
        address = f"{base} + {operand.offset}ll"
        if space in ("shared", "local"):
            return f"sim_{space}(t, {address}, {size})"
        if space in ("const", "param"):
            return f"sim_resolve(t, {address}, {size})"
        return f"SIM_GENERIC({address}, {size})"


Handler = Callable[[Op], str]

"""The extension's table of ops, as Python data."""

from typing import NamedTuple

from torch_elemwise._extension import _C


class Parameter(NamedTuple):
    name: str
    type: str  # as in the schema
    keyword_only: bool


class Op(NamedTuple):
    name: str
    family: str
    domain: str  # "any", "numeric" (no bool) or "float" (integers are promoted)
    parameters: tuple[Parameter, ...]

    @property
    def arity(self) -> int:
        return sum(parameter.type.startswith("Tensor") for parameter in self.parameters)


OPS = {
    row["name"]: Op(**{**row, "parameters": tuple(Parameter(*p) for p in row["parameters"])})
    for row in _C.table
}

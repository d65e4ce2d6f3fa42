"""The program, its types, the op table and the verifier."""

from fuser.ir.dtypes import DTYPES, DataType, Kind, Number
from fuser.ir.ops import OPS, UNSUPPORTED_OPS
from fuser.ir.program import Arg, Const, Input, Node, Output, Program, ScalarInput, TensorInput, Value
from fuser.ir.spec import Family, Op, Param, Takes, Typing
from fuser.ir.types import Axis, ScalarType, TensorType, Type
from fuser.ir.verify import infer, input_type, verify

__all__ = [
    "DTYPES", "OPS", "UNSUPPORTED_OPS", "Arg", "Axis", "Const", "DataType", "Family", "Input", "Kind", "Node",
    "Number", "Op", "Output", "Param", "Program", "ScalarInput", "ScalarType", "Takes", "TensorInput", "TensorType",
    "Type", "Typing", "Value", "infer", "input_type", "verify",
]  # fmt: skip

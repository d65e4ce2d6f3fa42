from corpus.case import Case, TensorRecipe, Values
from corpus.layouts import dense_strides
from fuser import DataType, FusionDefinition


def case_of(build, dtype=DataType.Float, shape=(4, 1), declared=None):
    """`build(ops, x)` on one input. Its axes are declared -1 by default; without any, it lives on the host."""
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=declared or [-1] * len(shape), contiguity=True, dtype=dtype, is_cpu=not shape)
        fd.add_output(build(fd.ops, x))
    strides = dense_strides(shape, fd.program.inputs[0].stride_order)
    recipe = TensorRecipe(dtype=dtype, shape=shape, strides=strides, values=Values(kind="integers", low=1, high=9))
    return Case(fd.program, ((recipe,),))

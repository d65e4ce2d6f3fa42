"""Bad programs and bad inputs raise FusionError, and say who, what was expected and what came."""

import subprocess
import sys

import pytest
import torch

import fuser
from fuser import DataType, FusionDefinition, FusionError, Options, pipeline
from fuser.lower import sizes
from fuser.runtime import nvrtc
from tests.compiler.helpers import define

BAD_CALLS = {
    r"add\(T0, T1\): expected shapes that broadcast, got \[4, 6\] and \[5\]": lambda ops, x, y, i: ops.add(x, y),
    r"sum\(T0\): dims: expected an axis from -2 to 1, got 2": lambda ops, x, y, i: ops.sum(x, [2]),
    r"sum\(T0\): dims: expected each axis at most once, got \[1, -1\]": lambda ops, x, y, i: ops.sum(x, [1, -1]),
    r"max\(T0\): dims: expected at least one axis.*got \[\]": lambda ops, x, y, i: ops.max(x, []),
    r"reshape\(T0\): new_shape: expected a shape of 24 elements.*got \[5, 5\]": lambda ops, x, y, i: ops.reshape(
        x, [5, 5]
    ),
    r"reshape\(T0\): new_shape: expected at most one -1": lambda ops, x, y, i: ops.reshape(x, [-1, -1]),
    r"permute\(T0\): dims: expected 2 entries, one for each axis, got 1": lambda ops, x, y, i: ops.permute(x, [0]),
    r"slice\(T0\): start_indices: expected 0 or more at axis 1, got -1": lambda ops, x, y, i: ops.slice(
        x, [0, -1], [4, 6]
    ),
    r"slice\(T1\): end_indices: expected at least the start, 3, at axis 0, got 2": lambda ops, x, y, i: ops.slice(
        y, [3], [2]
    ),
    r"slice\(T1\): strides: expected 1 or more at axis 0, got 0": lambda ops, x, y, i: ops.slice(y, [0], [2], [0]),
    r"pad\(T1\): pad_widths: expected \(left, right\) pairs.*got 3": lambda ops, x, y, i: ops.pad(y, [1, 1, 1]),
    r"pad\(T1\): pad_widths: expected to crop at most 5.*got \(-3, -3\)": lambda ops, x, y, i: ops.pad(y, [-3, -3]),
    r"pad\(T1, T0\): value: expected a scalar, got a tensor Float\[4, 6\]": lambda ops, x, y, i: ops.pad(y, [1, 1], x),
    r"cat\(T0, T1\): tensors\[1\]: expected the dtype and rank of Float\[4, 6\], got Float\[5\]": lambda ops, x, y, i: (
        ops.cat([x, y])
    ),
    r"cat\(\): tensors: expected at least one tensor, got none": lambda ops, x, y, i: ops.cat([]),
    r"squeeze\(T0\): dims: expected axis 0 to have size 1, got 4": lambda ops, x, y, i: ops.squeeze(x, [0]),
    r"expand\(T1\): shape: expected 5 or -1 at axis 0.*got 7": lambda ops, x, y, i: ops.expand(y, [7]),
    r"index_select\(T0, T1\): index: expected dtype Int or Int32, got Float": lambda ops, x, y, i: ops.index_select(
        x, y, 0
    ),
    r"gather\(T0, T2\): index: expected rank 2, got Int\[3\]": lambda ops, x, y, i: ops.gather(x, i, 0),
    r"where\(T1, T1, T1\): condition: expected dtype Bool, got Float\[5\]": lambda ops, x, y, i: ops.where(y, y, y),
    r"bitwise_and\(T1, T2\): expected integer or bool operands, got Float": lambda ops, x, y, i: ops.bitwise_and(y, i),
    r"cast: dtype: expected a DataType, got dtype torch.float16": lambda ops, x, y, i: ops.cast(x, torch.half),
    r"cast\(T0\): dtype: expected one of Bool, .*got UInt64": lambda ops, x, y, i: ops.cast(x, DataType.UInt64),
    r"iota\(\): step: expected a step other than 0": lambda ops, x, y, i: ops.iota(4, 0, 0),
    r"add: rhs: expected a tensor or a scalar, got str 'one'": lambda ops, x, y, i: ops.add(x, "one"),
    r"add: rhs: expected a tensor or a scalar, got no such argument": lambda ops, x, y, i: ops.add(x),
    r"sum: expected arguments among arg, dims, keepdim, dtype, got over=": lambda ops, x, y, i: ops.sum(x, over=[0]),
    r"fd.ops.summ: .*did you mean sum": lambda ops, x, y, i: ops.summ(x),
    r"add: rhs: .*got a torch tensor \(declare an input": lambda ops, x, y, i: ops.add(x, torch.ones(6)),
    r"sum\(T0, S3\): dims: .*got a scalar of dtype Int": lambda ops, x, y, i: ops.sum(x, [y.size(0)]),
    r"expected a position in a vector of 2 scalars, got 2": lambda ops, x, y, i: x.shape()[2],
    r"at: expected a position in a vector of 2 scalars, got -3": lambda ops, x, y, i: ops.at(x.shape(), -3),
    r"add_output: expected a tensor, got Scalar": lambda ops, x, y, i: ops.size(x, 0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_an_invalid_argument(message):
    with pytest.raises(FusionError, match=message):
        define(BAD_CALLS[message], torch.zeros(4, 6), torch.zeros(5), torch.zeros(3, dtype=torch.int64))


BAD_DECLARATIONS = {
    r"define_vector: expected integers, got float 2.5": lambda fd: fd.define_vector([1, 2.5]),
    r"define_vector: expected either values or size": lambda fd: fd.define_vector([1], size=1),
    r"define_tensor: stride_order: expected a list": lambda fd: fd.define_tensor([2, 3], stride_order=torch.arange(2)),
    r"from_pytorch: expected a dense tensor": lambda fd: fd.from_pytorch(torch.ones(2).to_sparse()),
    r"from_program: expected a fuser.ir.Program, got int 3": lambda fd: fd.from_program(3),
    r"alias_input: .*declared is_cpu": lambda fd: fd.add_output(-(x := fd.from_pytorch(torch.tensor(1.0))), x),
}


@pytest.mark.parametrize("message", BAD_DECLARATIONS)
def test_an_invalid_declaration(message):
    with pytest.raises(FusionError, match=message), FusionDefinition() as fd:
        BAD_DECLARATIONS[message](fd)


@pytest.mark.parametrize(
    ("call", "is_type_error"),
    [
        (lambda fd, x: fd.ops.add(x), True),
        (lambda fd, x: fd.ops.sum(x, over=[0]), True),
        (lambda fd, x: fd.ops.sum(x, [0.5]), True),
        (lambda fd, x: fd.ops.pad(x, [1, 1], x), True),
        (lambda fd, x: fd.add_output(x.size(0)), True),
        (lambda fd, x: fd.define_tensor([2], dtype=torch.half), True),
        (lambda fd, x: fd.ops.sum(x, [2]), False),
    ],
)
def test_arguments_that_do_not_fit_are_type_errors_too(call, is_type_error):
    with pytest.raises(FusionError) as raised, FusionDefinition() as fd:
        call(fd, fd.define_tensor([4]))
    assert isinstance(raised.value, TypeError) is is_type_error


def scaled_rows():
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1, 4], contiguity=[True, True])
        y = fd.define_tensor(shape=[-1, -1], contiguity=[False, None])
        fd.add_output(fd.ops.mul(fd.ops.add(x, y), fd.define_scalar(dtype=DataType.Int)))
    return fd


X, Y = torch.zeros(3, 4), torch.zeros(3, 1).expand(3, 4)
FREED = torch.zeros(3, 4)
FREED.untyped_storage().resize_(0)
MISALIGNED = torch.frombuffer(bytearray(64), dtype=torch.float32, count=12, offset=1).view(3, 4)
BAD_INPUTS = {
    r"input 0 \(T0\): expected a tensor with memory of its own": [FREED, Y, 1],
    r"input 0 \(T0\): expected an address that is a multiple of 4": [MISALIGNED, Y, 1],
    r"inputs: expected 3, one for each defined input, got 2": [X, Y],
    r"inputs: expected a list of tensors and scalars, got a torch.float32 tensor": X,
    r"input 0 \(T0\): expected rank 2 \(shape \[-1, 4\]\), got rank 1": [X[0], Y, 1],
    r"input 0 \(T0\): expected dtype Float \(torch.float32\), got torch.float64": [X.double(), Y, 1],
    r"input 0 \(T0\): expected size 4 at axis 1 .*got 5": [torch.zeros(3, 5), Y, 1],
    r"input 0 \(T0\): expected stride 1 at axis 1, .*got strides \[1, 3\]": [torch.zeros(4, 3).t(), Y, 1],
    r"input 0 \(T0\): expected stride 4 at axis 0, .*got strides \[8, 1\]": [torch.zeros(3, 8)[:, :4], Y, 1],
    r"input 1 \(T1\): expected stride 0 at axis 1, which is declared expanded": [X, X, 1],
    r"input 1 \(T1\): expected a tensor on a CUDA device or the CPU, got one on meta": [X, Y.to("meta")[:, :1], 1],
    r"input 0 \(T0\): expected a tensor, got float 1.5": [1.5, Y, 1],
    r"input 0 \(T0\): expected a dense tensor, got a torch.sparse_coo one": [X.to_sparse(), Y, 1],
    r"input 2 \(S3\): expected a Python int for dtype Int, got float 1.5": [X, Y, 1.5],
    r"input 2 \(S3\): expected a Python int for dtype Int, got a torch.float32 tensor": [X, Y, X],
    r"input 2 \(S3\): expected an integer that fits Int, got 18446744073709551616": [X, Y, 2**64],
    r"add\(T0, T1\): .*axis 0 has sizes 3 and 2": [X, Y[:2], 1],
    r"add\(T0, T1\): .*an axis declared -1 does not broadcast when it is 1": [X, Y[:1], 1],
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_a_bad_input_even_after_a_good_call(message):
    fd = scaled_rows()
    fd.execute([X, Y, 1])
    with pytest.raises(FusionError, match=message):
        fd.execute(BAD_INPUTS[message])


def test_a_storage_too_small_for_its_tensor():
    shrunk = torch.zeros(4, 4)[1:]
    shrunk.untyped_storage().resize_(60)
    with pytest.raises(FusionError, match=r"input 0 \(T0\): expected a storage of at least 64 bytes, got one of 60"):
        scaled_rows().execute([shrunk, Y, 1])


def test_a_device_that_contradicts_the_tensors():
    with pytest.raises(FusionError, match=r"input 0 \(T0\): expected a tensor on device cuda, .*got one on cpu"):
        scaled_rows().execute([X, Y, 1], device="cuda")
    with pytest.raises(FusionError, match=r"device: expected cpu, cuda.*got 'tpu'"):
        scaled_rows().execute([X, Y, 1], device="tpu")


@pytest.mark.gpu
def test_tensors_on_two_devices():
    with pytest.raises(FusionError, match=r"input 1 \(T1\): expected a tensor on device cuda:0, like input 0 .*on cpu"):
        scaled_rows().execute([X.cuda(), Y, 1])


def test_bad_options():
    with pytest.raises(FusionError, match="vector: expected one of None, 1, 2, 4, 8, got 3"):
        Options(vector=3)
    with pytest.raises(FusionError, match=r"options: expected fuser\.Options"):
        scaled_rows().execute([X, Y, 1], options={"vector": 2})


def test_an_overlapping_input_cannot_be_updated():
    with FusionDefinition() as fd:
        x = fd.define_tensor([3, 4])
        fd.add_output(fd.ops.neg(x), alias_input=x)
    with pytest.raises(FusionError, match=r"input 0 \(T0\): expected elements that do not overlap"):
        fd.execute([Y])


@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_a_bad_index_is_named_and_the_next_call_works(device, bad):
    table, index = torch.arange(5.0, device=device), torch.tensor([1, bad, 3], device=device)
    fd = define(lambda ops, table, index: ops.index_select(table, index, 0), table, index)
    with pytest.raises(fuser.BadIndexError, match=rf"T2 = index_select\(T0, T1\).*from 0 to 4, got {bad}"):
        fd.execute([table, index])
        fuser.synchronize()
    index[1] = 4
    assert fd.execute([table, index])[0].tolist() == [1, 4, 3]
    fuser.synchronize()


def test_an_index_that_padding_made_up_is_not_reported(device):
    table, index = torch.arange(5.0, device=device), torch.tensor([6, 8, 7], device=device)
    fd = define(lambda ops, table, index: ops.pad(ops.gather(table, ops.sub(index, 5), 0), [1, 1]), table, index)
    assert fd.execute([table, index])[0].tolist() == [0, 1, 3, 2, 0]
    fuser.synchronize()


@pytest.mark.gpu
def test_a_bad_index_on_a_gpu_spoils_its_element_and_fails_the_next_call():
    table, index = torch.arange(5.0, device="cuda"), torch.tensor([1, 7], device="cuda")
    fd = define(lambda ops, table, index: ops.gather(table, index, 0), table, index)
    assert fd.execute([table, index])[0].isnan().tolist() == [False, True]
    with pytest.raises(fuser.BadIndexError, match=r"got 7 \(in an earlier call"):
        fd.execute([table, index % 5])


@pytest.mark.gpu
def test_a_bad_index_in_the_last_call_is_printed_at_exit():
    table, index = torch.arange(5.0, device="cuda"), torch.tensor([1, 7], device="cuda")
    script = define(lambda ops, table, index: ops.gather(table, index, 0), table, index).repro_script_for()
    script += "fd.execute([torch.zeros(5, device='cuda'), torch.tensor([1, 7], device='cuda')])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "BadIndexError: T2 = gather(T0, T1) along axis 0: expected an index from 0 to 4, got 7" in done.stderr


def test_a_bug_in_the_fuser_carries_a_script_that_shows_it(monkeypatch):
    monkeypatch.setattr(pipeline, "choose_stages", lambda *_: [][0])
    with pytest.raises(fuser.InternalError, match="IndexError") as caught:
        scaled_rows().execute([X, Y, 1], options=Options(vector=2))
    assert not isinstance(caught.value, FusionError)
    with pytest.raises(fuser.InternalError, match="IndexError"):
        exec(caught.value.repro, {})


def test_without_a_compiler(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    x = torch.zeros(1237)  # a size that no other test has compiled
    with pytest.raises(fuser.ToolchainError, match=r"No C\+\+ compiler found.*apt install g\+\+"):
        define(lambda ops, x: ops.neg(x), x).execute([x])


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(fuser.ToolchainError, match=r"pip install cupy-cuda1[23]x"):
        nvrtc.compile_cubin("", 90)


def test_a_storage_that_shrank_after_a_good_call():
    whole = torch.ones(8, 6)
    tail = whole[4:]
    fd = define(lambda ops, x: ops.neg(x), tail)
    fd.execute([tail])
    whole.untyped_storage().resize_(112)
    with pytest.raises(FusionError, match=r"input 0 \(T0\): expected a storage of at least 192 bytes, got one of 112"):
        fd.execute([tail])


def test_a_repro_makes_the_call_that_turned_sizes_into_arguments(monkeypatch):
    fd = scaled_rows()
    fd.execute([X, Y, 1])
    monkeypatch.setattr(sizes, "Symbol", None)
    with pytest.raises(fuser.InternalError, match="TypeError") as caught:
        fd.execute([X[:2], Y[:2], 1])
    with pytest.raises(fuser.InternalError, match="TypeError"):
        exec(caught.value.repro, {})

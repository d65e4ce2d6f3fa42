"""The names around the ops that nvFuser's scripts use."""

import pytest
import torch
from torch.nn import functional

import fuser
from fuser import DataType, FusionDefinition, FusionError, UnsupportedError, pytorch_utils
from tests.compiler.helpers import define, whole_numbers


def test_the_version_compares_as_a_version():
    assert "0.2.9" < fuser.version() < "0.10.0"
    assert isinstance(fuser.version(), str)


def test_dtype_maps():
    given = (torch.bfloat16, torch.int64, torch.float8_e5m2, float)
    expected = [DataType.BFloat16, DataType.Int, DataType.Float8_e5m2, DataType.Double]
    assert list(map(pytorch_utils.torch_dtype_to_nvfuser_dtype, given)) == expected
    assert pytorch_utils.python_scalar_to_nvfuser_dtype(True) is DataType.Bool
    with pytest.raises(UnsupportedError, match=r"got torch\.qint8"):
        pytorch_utils.torch_dtype_to_nvfuser_dtype(torch.qint8)


def test_contiguity_without_a_stride_order():
    assert fuser.compute_contiguity([2, 1, 3, 4], [24, 7, 8, 1]) == [True, None, False, True]


def test_the_dialect_of_2022_divides_integers_truly():
    fusion = fuser.FusionManager.get()
    with FusionDefinition(fusion) as fd:
        fd.add_output(fd.Ops.div(fd.define_tensor(1, DataType.Int), 2))
    assert fusion.execute([torch.tensor([1, 3])])[0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("op", ["gather", "take_along_axis"])
def test_labels_that_promotion_made_floats_still_index(op):
    def body(ops, scores, labels):
        return getattr(ops, op)(scores, ops.where(labels != -100, labels, 0.0), 1)

    inputs = [torch.arange(6.0).view(2, 3), torch.tensor([[2], [-100]])]
    assert define(body, *inputs).execute(inputs)[0].tolist() == [[2], [3]]


def test_kernel_text():
    x = whole_numbers(4)
    fd = define(lambda ops, x: ops.tanh(x), x)
    with pytest.raises(FusionError, match="expected an earlier execute"):
        fd.last_cuda_code()
    fd.execute([x])
    code = fd.last_cuda_code()
    assert code == fd.cuda_code_for([x]) == fd.fec.get_cuda_kernel([x]) and "tanh" in code
    assert "int_gcd" in fd.cuda_code_for([x], intrinsic_code=True) and "int_gcd" not in code


def test_what_is_out_can_be_imported_and_says_so_when_used():
    from fuser import DeviceMesh, ParallelType

    class Scheduled(FusionDefinition):
        def definition(self):
            self.add_output(-self.define_tensor([1]))

        def schedule(self):
            self.sched.split(0)

    uses = {
        "DeviceMesh: multi-device": lambda: DeviceMesh([0, 1]),
        "ParallelType: .*no manual scheduling": lambda: ParallelType.block_x,
        "fd.sched: .*no manual scheduling": Scheduled().schedule,
        "Scheduled.schedule: .*no manual scheduling": lambda: Scheduled().execute([torch.ones(1)]),
        "fd.fusion_ir: .*fd.explain": Scheduled().fusion_ir,
        "fd.fusion: .*fd.explain": lambda: Scheduled().fusion.print_math(),
        "scaled_mm: .*block-scaled matmuls": FusionDefinition().ops.scaled_mm,
        "got Float4_e2m1fn": lambda: FusionDefinition().define_tensor([2], dtype=DataType.Float4_e2m1fn),
    }
    for message, use in uses.items():
        with pytest.raises(UnsupportedError, match=message):
            use()
    assert Scheduled().execute([torch.ones(1)], override_user_schedule=True)[0].item() == -1
    assert not hasattr(fuser, "DeviceMash")


@pytest.mark.parametrize(("training", "channels_last"), [(True, False), (False, True)])
def test_batch_norm_matches_torch(training, channels_last, device):
    x = whole_numbers(4, 3, 5, device=device)
    weight, bias, mean, variance = whole_numbers(4, 3, low=1, device=device).unbind()
    statistics = [mean.clone(), variance.clone()]
    expected = functional.batch_norm(x, *statistics, weight, bias, training, 0.25, 1e-3)
    inputs = [x.movedim(1, -1) if channels_last else x, weight, bias, mean, variance]
    fd = define(lambda ops, *args: ops.batch_norm(*args, 0.25, 1e-3, training, channels_last)[0], *inputs)
    (result,) = fd.execute(inputs)
    torch.testing.assert_close(
        [result.movedim(-1, 1) if channels_last else result, mean, variance], [expected, *statistics]
    )

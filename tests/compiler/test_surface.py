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


def test_a_handle_says_whether_it_is_a_tensor():
    x = FusionDefinition().define_tensor([2])
    assert isinstance(x, fuser.TensorView) and x.is_tensor() and not x.size(0).is_tensor()


def test_a_floating_scalar_serves_as_a_size():
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([-1]), fd.define_scalar(dtype=DataType.Double)
        fd.add_output(fd.ops.reshape(x, [rows, fd.define_scalar(2.0), -1]))
        fd.add_output(fd.ops.reshape(x, fd.define_vector([x.size(0) * 0.5, 2])))
    for rows, shape in ((3.0, (3, 2, 2)), (6.5, (6, 2, 1))):
        assert [each.shape for each in fd.validate([torch.arange(12.0), rows])] == [shape, (6, 2)]


def scaling(factor):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([1]) * factor)
    return fd


def test_equal_fusions_share_their_plans_through_a_cache():
    cache, inputs, plans = fuser.LRUCache(max_fusions=2), [torch.ones(1)], []
    for factor in (0.0, -0.0, 0.0, 2.0, 0.0, -0.0):
        fd = scaling(factor)
        fd.fec = cache.cache_compile(fd.fusion)
        del fd._fusion
        assert str(fd.execute(inputs)[0].item()) == str(factor)
        plans.append(fd.explain(inputs))
    assert plans[0] is plans[2] is plans[4] and plans[1] is not plans[5]
    assert (cache.num_fusions(), cache.stats()) == (2, "2 of 2 fusions; 2 hits in 6 lookups")
    with pytest.raises(FusionError, match="fec: expected what cache_compile gave for this fusion"):
        scaling(3.0).fec = fd.fec
    cached = fuser.LruFusionCache()(scaling)
    assert cached(2.0).explain(inputs) is cached(2.0).explain(inputs) and cached.num_fusions() == 1


def test_a_test_that_runs_out_of_memory_is_tried_again_and_then_skipped():
    @pytorch_utils.retry_on_oom_or_skip_test
    def hungry(failures):
        if failures.pop():
            raise torch.OutOfMemoryError("1 TiB")
        return "passed"

    assert hungry([False, True]) == "passed"
    with pytest.raises(pytest.skip.Exception, match="1 TiB"):
        hungry([True, True])


@pytest.mark.parametrize(("for_thunder", "stride"), [(False, 0), (True, 1)])
def test_thunder_gets_eagers_strides_for_what_is_computed_from_an_expanded_tensor(for_thunder, stride):
    fd = FusionDefinition()
    if for_thunder:
        fd._selected_device = None
    with fd:
        expanded = fd.ops.expand(fd.define_tensor([1]), [3])
        for output in (
            expanded,
            expanded - 1,
            fd.ops.cast(expanded, DataType.Half),
            fd.ops.stride_order(expanded, [0]),
        ):
            fd.add_output(output)
    assert [each.stride(0) for each in fd.validate([torch.ones(1)])] == [0, stride, stride, stride]

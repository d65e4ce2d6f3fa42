import hashlib
import math
from dataclasses import replace

import pytest
import torch

from corpus.case import SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.recipes import RecipeError, make_inputs, make_tensor
from fuser import FusionDefinition
from fuser.ir import DataType, Program

KINDS = [
    Values(kind="integers", low=-5, high=9, seed=1),
    Values(kind="uniform", low=-2.5, high=7.0, seed=2),
    Values(kind="normal", low=1.0, high=3.0, seed=3),
    Values(kind="constant", low=2.7),
    Values(kind="arange", low=-3, high=11),
    Values(kind="normal", seed=4, special=0.3),
]
# Stored entries depend on these bytes. If this test fails, mend the code: never the digests.
GOLDEN = {
    DataType.Bool: "119720efab2c3fb8988468fb",
    DataType.Int32: "a1daf341130a1bee6a7e988d",
    DataType.Int: "f0344124b65d8611eb6ee9c5",
    DataType.Half: "56c1292d40057a8b52b73084",
    DataType.BFloat16: "cef98fae62029c55de24754d",
    DataType.Float: "bdb4f177cf237f1643b62fbc",
    DataType.Double: "67356bbe04514dc4abe10e47",
    DataType.UInt8: "de579101d5139ab04b740b2b",
    DataType.Int8: "d772a04bcb6e7af061095baa",
    DataType.Int16: "2d01529236eda30d59c4bf8a",
    DataType.Float8_e4m3fn: "251e49cd3cecd30eca19ce49",
    DataType.Float8_e5m2: "c52761a0cf673c40faeec15c",
    DataType.ComplexFloat: "1e8ded8556444d035b1fb9c4",
    DataType.ComplexDouble: "4bac96a58f19b5d73d77c113",
}
PLAIN = TensorRecipe(dtype=DataType.Float, shape=(70000,), strides=(1,), values=KINDS[1])


def filled(values, dtype=DataType.Float, device="cpu"):
    return make_tensor(replace(PLAIN, dtype=dtype, values=values), device).cpu()


@pytest.mark.parametrize("dtype", GOLDEN)
def test_the_bytes_never_change(dtype, device):
    kinds = [replace(values, low=abs(values.low)) for values in KINDS] if dtype is DataType.UInt8 else KINDS
    data = b"".join(filled(values, dtype, device).view(torch.uint8).numpy().tobytes() for values in kinds)
    assert hashlib.sha256(data).hexdigest()[:24] == GOLDEN[dtype]


def test_each_kind_has_its_distribution():
    integers, uniform, normal, constant, counted, special = map(filled, KINDS)
    assert integers.unique().tolist() == list(range(-5, 10))
    assert -2.5 <= uniform.min() < -2.49 and 6.99 < uniform.max() <= 7
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((1, 3), abs=0.05)
    assert (constant == 2.7).all()
    assert counted[:17].tolist() == [*range(-3, 12), -3, -2]
    assert (special != filled(replace(KINDS[5], special=0))).float().mean() == pytest.approx(0.3, abs=0.01)
    assert special.isnan().any() and special.isneginf().any() and (special == torch.finfo().max).any()


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.BFloat16, DataType.Float8_e4m3fn, DataType.Float8_e5m2])
def test_narrow_floats_round_as_torch_does(dtype):
    assert torch.equal(filled(KINDS[2], dtype), filled(KINDS[2]).to(dtype.torch))


def test_gaps_and_the_offset_hold_values():
    view = make_tensor(replace(PLAIN, shape=(3, 2), strides=(1, 5), offset=4))
    assert (view.stride(), view.storage_offset(), view.untyped_storage().nbytes()) == ((1, 5), 4, 4 * 12)
    assert torch.equal(view.as_strided((12,), (1,), 0), make_tensor(PLAIN)[:12])


def test_a_view_past_two_to_the_31_holds_what_its_positions_say(device):
    values = Values(kind="arange", low=0, high=99)
    recipe = TensorRecipe(dtype=DataType.Half, shape=(2, 2, 3), strides=(2**31, 0, 1), offset=1, values=values)
    assert make_tensor(recipe, device)[:, 1].tolist() == [[1, 2, 3], [49, 50, 51]]


def test_a_call_honours_host_tensors_scalars_and_sharing(device):
    with FusionDefinition() as fd:
        fd.define_tensor(shape=[-1])
        fd.define_tensor(shape=[], is_cpu=True)
    call = (PLAIN, replace(PLAIN, shape=(), strides=()), ScalarRecipe(2.5), SameAs(0))
    first, host, scalar, again = make_inputs(call, device, fd.program)
    assert (first.device.type, host.device.type, scalar) == (device, "cpu", 2.5)
    assert again is first


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (SameAs(0), "SameAs: expected the position of an earlier input"),
        (ScalarRecipe("1"), "value: expected a number"),
        (3, "expected a TensorRecipe"),
        (replace(PLAIN, dtype=DataType.UInt64), "dtype: expected one of"),
        (replace(PLAIN, strides=(1, 1)), "strides: expected 1 entries"),
        (replace(PLAIN, strides=(-1,)), "strides: expected 64-bit integers of 0 or more"),
        (replace(PLAIN, offset=2**40), "expected a storage of at most 64 GiB"),
        (replace(PLAIN, values=Values(kind="zipf")), "kind: expected one of"),
        (replace(PLAIN, values=Values(kind="integers", low=2, high=1)), "high: expected at least low"),
        (replace(PLAIN, values=Values(kind="integers", low=0.5)), "low: expected a whole number"),
        (replace(PLAIN, values=Values(kind="uniform", high=math.inf)), "high: expected a finite number"),
        (replace(PLAIN, values=Values(kind="normal", high=-1)), "high: expected a deviation"),
        (replace(PLAIN, values=Values(kind="normal", special=2)), "special: expected a share"),
        (replace(PLAIN, dtype=DataType.Int32, values=Values(kind="constant", low=2**31)), "low: .* fits Int32"),
    ],
)
def test_a_bad_recipe_is_named(recipe, message):
    with pytest.raises(RecipeError, match=f"recipe for input 0: {message}"):
        make_inputs((recipe,), "cpu", Program((), (), ()))

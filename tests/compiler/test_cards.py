"""Other cards, drivers and compilers than those that the fuser is developed on."""

import gc
import re
import struct
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch

from fuser import DataType, DeviceProfile, FusionDefinition, Options, ToolchainError
from fuser.runtime import cuda, devices, driver, nvrtc
from tests.benchmarks.workloads import WORKLOADS, build
from tests.cards import CARDS
from tests.compiler.helpers import define, run_checked
from tests.compiler.test_schedules import workload_plan

SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_plans_keep_within_the_card(name, card):
    for kernel in workload_plan(name, Options(profile=cuda.profile_of(CARDS[card]))).kernels:
        assert kernel.schedule.cluster == 1 and kernel.shared_bytes <= CARDS[card].shared_memory_per_block_optin


@pytest.mark.parametrize("name", ["softmax", "layernorm"])
def test_a_row_too_long_for_a_t4s_shared_memory_is_right(device, name):
    options = Options(profile=cuda.profile_of(CARDS["t4"]), cluster=8, shared=True)
    run_checked(*build(name, device, [2, 20000]), options=options)


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_an_error(cupy):
    newest = max(cupy.cuda.nvrtc.getSupportedArchs())
    assert f".target sm_{newest}".encode() in nvrtc.compile_cubin(SOURCE, 990)
    with pytest.raises(ToolchainError, match="the GPU is sm_35"):
        nvrtc.compile_cubin(SOURCE, 35)


def test_another_patch_of_nvrtc_compiles_anew(cupy, monkeypatch):
    release, compiled = nvrtc._release(cupy.cuda.nvrtc), []
    assert "V{}.{}.".format(*cupy.cuda.nvrtc.getVersion()) in release
    code = nvrtc.compile_cubin(SOURCE, 80)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: compiled.append(1) or code)
    for patch in ("one", "one", "two"):
        monkeypatch.setattr(nvrtc, "_release", lambda _, patch=patch: release + patch)
        nvrtc.compile_cubin(SOURCE, 80)
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("control", "is_code", "again"),
    [(0x004FE20003801100, True, True), (0x004FE20003FE1100, True, False), (0x004FE20003801100, False, False)],
)
def test_a_clamp_that_also_compares_is_compiled_again_without_optimizing(cupy, monkeypatch, control, is_code, again):
    """The words are CUDA 13.0's for VIMNMX.RELU, with a predicate among its results and without."""
    code, flags = nvrtc.compile_cubin(SOURCE, 90), []
    place = code.index(nvrtc._instructions(code)) if is_code else 16  # else in the file's header
    code = code[:place] + struct.pack("<QQ", 0x0000000302007848, control) + code[place + 16 :]
    monkeypatch.setattr(nvrtc, "_release", lambda _: f"{control} {is_code}")
    monkeypatch.setattr(nvrtc, "_compile", lambda _, __, given, ___: flags.append(given) or code)
    nvrtc.compile_cubin(SOURCE, 90)
    assert ["--ptxas-options=-O0" in each for each in flags] == [False] + [True] * again


def gathered_rows_held_in_shared_memory(device):
    """With 64-bit indices and a size that has changed, where the second row starts takes a shift by 31."""
    profile = DeviceProfile(multiprocessors=16, max_block=32, block_elements=100, shared_bytes=4096)
    options = Options(profile=profile, cluster=8, unaligned=True, inline=False, wide_index=True)

    def body(ops, x, at):
        return ops.eq(taken := ops.index_select(x, at, 0), ops.min(taken, [0], True))

    calls = [[torch.full((n,), 370, device=device), torch.arange(n, device=device).int().flip(0)] for n in (5, 2)]
    return define(body, *calls[0], static=False), calls, options


def test_a_shift_is_not_compiled_as_a_negative_product(cupy, monkeypatch):
    fd, calls, options = gathered_rows_held_in_shared_memory("cpu")
    (kernel,) = [fd.explain(inputs, options=options) for inputs in calls][-1].kernels
    sound, flags = nvrtc.compile_cubin(kernel.source, 90), []
    assert not nvrtc.may_have_negated_shift(sound)
    place = sound.index(nvrtc._instructions(sound))
    faulty = sound[:place] + struct.pack("<Q", 0x8000000002047825) + sound[place + 8 :]  # CUDA 13.0's word
    monkeypatch.setattr(nvrtc, "cached", lambda _, build: build())
    monkeypatch.setattr(nvrtc, "_release", lambda _: "")
    monkeypatch.setattr(nvrtc, "_compile", lambda _, __, given, ___: flags.append(given) or faulty)
    nvrtc.compile_cubin(kernel.source, 90)
    assert ["--ptxas-options=-O0" in each for each in flags] == [False, True]


def test_rows_in_shared_memory_are_found_with_wide_indices(device):
    fd, calls, options = gathered_rows_held_in_shared_memory(device)
    assert all(fd.execute(inputs, options=options)[0].all() for inputs in calls)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("byte", ["int8", "uint8"])
def test_a_product_of_bytes_in_an_upper_lane_keeps_both_factors(cupy, byte, architecture):
    source = f"""#include "fuser.cuh"
    using namespace fuser;
    extern "C" __global__ void pair(const {byte}* a, const {byte}* b, int16* out) {{
      Vector<int16, 2> y;
      for (int lane = 0; lane < 2; ++lane) set_lane(y, lane, cast<int16>(wrapping_mul<int>(a[lane], b[lane])));
      store_vector(out, 0, y);
    }}"""
    flags = ["--std=c++17", f"--gpu-architecture=compute_{architecture}"]
    assert nvrtc._compile(cupy.cuda.nvrtc, source, flags, cupy.cuda.nvrtc.getPTX).count(b"ld.global") == 4


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("step", [1, 2, 7])
def test_bytes_are_multiplied_in_16_bits(device, dtype, step):
    x, y = (torch.randint(256, (64, 40 * step), device=device).to(dtype)[:, ::step] for _ in range(2))
    fd = define(lambda ops, *both: ops.mul(*(ops.cast(each, DataType.Int16) for each in both)), x, y)
    assert torch.equal(fd.execute([x, y], options=Options(vector=8))[0], x.short() * y.short())


def planes_off_a_boundary(device):
    """Its loads are shifted, and 2^23 bytes apart."""
    x = torch.arange(2**25 + 2, dtype=torch.int32, device=device)[2:].view(32, 2**20).t()
    return define(lambda ops, x: ops.neg(x), x), x


@pytest.mark.parametrize("architecture", [80, 90])
def test_no_load_has_an_offset_that_wraps_round(cupy, monkeypatch, architecture):
    fd, x = planes_off_a_boundary("cpu")
    (kernel,) = fd.explain([x]).kernels
    made, compile_ = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "cached", lambda _, build: build())
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: made.append(compile_(*given)) or made[-1])
    assert not nvrtc.may_have_wrapped_offset(nvrtc.compile_cubin(kernel.source, architecture))
    if not any(nvrtc.may_have_wrapped_offset(each) for each in made if each.startswith(b"\x7fELF")):
        pytest.skip("this NVRTC gets the kernel right by itself")


def test_shifted_loads_far_apart_are_right(device):
    fd, x = planes_off_a_boundary(device)
    assert torch.equal(fd.execute([x])[0], -x)


def test_a_long_chain_of_transposes_compiles(cupy):
    def body(ops, x):
        for _ in range(40):
            x = ops.reshape(ops.permute(x, [1, 0]), [3, 8])
        return [x]

    x = torch.ones(3, 16, dtype=torch.bfloat16)[:, ::2]
    (kernel,) = define(body, x).explain([x], options=Options(vector=4, unaligned=True)).kernels
    assert "opaque" in kernel.definition and nvrtc.compile_cubin(kernel.source, 90)


@pytest.mark.parametrize(("status", "blamed"), [(222, True), (35, True), (700, False)])
def test_only_an_old_driver_is_blamed_on_the_toolchain(cupy, monkeypatch, status, blamed):
    class Refusal(RuntimeError):
        pass

    Refusal.status = status
    monkeypatch.setattr(cupy.cuda.driver, "CUDADriverError", Refusal)
    monkeypatch.setattr(cupy.cuda.runtime, "driverGetVersion", lambda: 12020)
    expected = pytest.raises(ToolchainError, match=r"for CUDA 12\.2.*Update") if blamed else pytest.raises(Refusal)
    with expected, driver.blaming_an_old_driver():
        raise Refusal


def test_a_thread_without_a_context_gets_that_of_its_own_gpu(cupy, monkeypatch):
    chosen = []
    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", lambda: 0)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", chosen.append)
    driver.make_context_current(3)
    assert chosen == [3]


@pytest.mark.gpu
def test_a_new_thread_can_compile_and_launch():
    x, results = torch.arange(5.0, device="cuda"), []
    thread = threading.Thread(target=lambda: results.extend(define(lambda ops, x: x + 0.375, x).execute([x])))
    thread.start()
    thread.join()
    assert torch.equal(results[0], x + 0.375)


@pytest.mark.gpu
def test_ptx_for_an_older_card_runs(monkeypatch):
    if torch.cuda.get_device_capability() <= (8, 0):
        pytest.skip("needs a card that is newer than an A100")
    monkeypatch.setattr(nvrtc.import_cupy().cuda.nvrtc, "getSupportedArchs", lambda: [75, 80])
    x = torch.arange(5.0, device="cuda")
    run_checked(define(lambda ops, x: x + 0.625, x), [x])


@pytest.mark.gpu
@pytest.mark.parametrize(("room", "cluster"), [(None, 8), (7, 4), (0, 1)])
def test_clusters_are_no_larger_than_the_driver_has_room_for(monkeypatch, room, cluster):
    if devices.processor_for(torch.device("cuda", 0)).profile.max_cluster < 8:
        pytest.skip("needs a whole card with clusters")
    if room is not None:
        monkeypatch.setattr(cuda, "largest_cluster", lambda *_: room)
    assert cuda.Gpu(0).profile.max_cluster == cluster


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [True, False])
def test_a_cuda_graph_alone_keeps_its_kernels_loaded(monkeypatch, captured):
    x, starts, starter = torch.ones(8, device="cuda"), [], cuda.starter
    monkeypatch.setattr(cuda, "starter", lambda loaded: starts.append(weakref.ref(made := starter(loaded))) or made)
    fd, graph = define(lambda ops, x: x + 0.875, x), torch.cuda.CUDAGraph()
    fd.execute([x])
    with torch.cuda.graph(graph) if captured else nullcontext():
        (y,) = fd.execute([x])
    del fd
    devices.GPUS[0]._functions._items.clear()
    gc.collect()
    assert (starts[0]() is not None) == captured
    if captured:
        x.fill_(2)
        graph.replay()
        assert y.tolist() == [2.875] * 8


def philox(key, counter):
    """The reference block, as its paper defines it."""
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = (second >> 32 ^ counter[1] ^ key[0], second % 2**32, first >> 32 ^ counter[3] ^ key[1], first % 2**32)
        key = ((key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32)
    return counter


def test_an_element_takes_the_block_at_its_calls_offset_in_a_sequence_of_its_own(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.uniform(0.0, 1.0, [4], rng_seed=11, rng_offset=5, dtype=DataType.Float))
    expected = [(philox((11, 0), (5, 0, position, 0))[1] >> 8) / 2**24 for position in range(4)]
    assert fd.execute([], device=device)[0].tolist() == expected


@pytest.mark.gpu
def test_draws_share_no_block_with_torchs_own():
    """torch gives each thread a sequence, and each call a block of it. Our doubles start with a block's second word."""
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.uniform(0.0, 1.0, [64], dtype=DataType.Double))
    torch.manual_seed(3)
    drawn = [(fd.execute([])[0], torch.rand(64, dtype=torch.float64, device="cuda")) for _ in range(32)]
    ours = {int(number * 2**32) for draws, _ in drawn for number in draws.tolist()}
    torchs = {philox((3, 0), (2 * turn + 1, 0, thread, 0))[1] for turn in range(32) for thread in range(64)}
    assert torch.cuda.default_generators[0].get_offset() == 64 * 4 and ours.isdisjoint(torchs)


COMPARED = {
    "argsort": lambda ops, v: ops.argsort(v, 1),
    "topk": lambda ops, v: ops.topk(v, 2, 1)[1],
    "argmax": lambda ops, v: ops.argmax(v, 1),
    "is the max": lambda ops, v: ops.eq(v, ops.max(v, [1], True)),
    "max": lambda ops, v: ops.max(v, [1]),
}


def scaled_and_shifted(use, rows, device, dtype):
    """Once a size has changed, loads are guarded, and the compiler would fuse only some copies of the product."""
    inputs = [torch.randn(*shape, device=device, dtype=dtype) for shape in ((rows, 4), (4,), (4,))]
    return define(lambda ops, x, w, b: use(ops, ops.add(ops.mul(x, w), b)), *inputs, static=False), inputs


USES = {
    **COMPARED,
    "argsort of integers": lambda ops, v: ops.argsort(ops.cast(v, DataType.Int32), 1),
    "argsort of a mask": lambda ops, v: ops.argsort(ops.gt(v, 0), 1),
    "scatter_max": lambda ops, v: ops.scatter_max(v, ops.cast(ops.isnan(v), DataType.Int), v, 0),
    "relu": lambda ops, v: ops.relu(v),
}


@pytest.mark.parametrize("name, dtype", [*((name, torch.float32) for name in USES), ("argsort", torch.float64)])
def test_no_product_is_fused_into_a_value_that_is_compared(cupy, name, dtype):
    fd, inputs = scaled_and_shifted(USES[name], 1000, "cpu", dtype)
    flags = ["--std=c++17", "--gpu-architecture=compute_90"]
    codes = [
        nvrtc._compile(cupy.cuda.nvrtc, each.source, flags, cupy.cuda.nvrtc.getPTX)
        for each in fd.explain(inputs).kernels
    ]
    # The assembler may still fuse a `mul` that names no rounding.
    assert any(re.search(rb"fma\.|mul\.f(32|64)", code) for code in codes) == (name == "relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_that_is_worked_out_twice_equals_itself(device, dtype):
    fd, (x, w, b) = scaled_and_shifted(lambda ops, v: [use(ops, v) for use in COMPARED.values()], 999, device, dtype)
    for rows in (999, 768):
        v = x[:rows] * w + b
        expected = v.argsort(stable=True), v.topk(2)[1], v.argmax(1), v == v.amax(1, True), v.amax(1)
        assert all(map(torch.equal, fd.execute([x[:rows], w, b]), expected))

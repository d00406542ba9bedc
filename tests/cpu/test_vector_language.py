import numpy as np
import pytest

from skerry.backends.cpu import vector
from skerry.backends.cpu.vector import Kernel, Record, compile_kernel, compiler, f32, i32, i64, u16
from skerry.errors import SkerryError


def elementwise(k, function, source, target):
    x, y, count = k.pointer(source), k.pointer(target), k.integer()
    with k.loop(0, count, k.isa.lanes) as i:
        (y + i).store(getattr(vector, function)((x + i).load(k.isa.lanes)))


def apply(isa, function, x, source, target, dtype):
    y = np.zeros(len(x), dtype)
    compile_kernel(isa, elementwise, function, source, target)(x, y, len(x))
    return y


def test_every_half_converts_as_numpy_does(isa):
    halves = np.arange(1 << 16, dtype=np.uint16)
    floats = apply(isa, "from_half", halves, u16, f32, np.float32)
    with np.errstate(invalid="ignore"):  # Arm flags signalling NaNs
        np.testing.assert_array_equal(floats, halves.view(np.float16).astype(np.float32))


def test_floats_round_to_the_nearest_finite_half(isa):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(1 << 16) * 10.0 ** rng.uniform(-9, 6, 1 << 16)).astype(np.float32)
    x[:6] = [np.inf, -np.inf, np.nan, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25]
    halves = apply(isa, "to_half", x, f32, u16, np.uint16).view(np.float16)
    np.testing.assert_array_equal(halves, x.clip(-65504, 65504).astype(np.float16))


def test_exp_is_accurate_and_exact_at_its_ends(isa):
    x = np.linspace(-87, 87, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply(isa, "exp", x, f32, f32, np.float32), np.exp(x.astype(float)), rtol=3e-7)
    ends = np.array([0, -88, -1e30, -np.inf] * 4, np.float32)
    assert apply(isa, "exp", ends, f32, f32, np.float32)[:4].tolist() == [1, 0, 0, 0]


def test_exp2_is_accurate_and_exact_at_its_ends(isa):
    x = np.linspace(-125, 127, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply(isa, "exp2", x, f32, f32, np.float32), np.exp2(x.astype(float)), rtol=3e-7)
    ends = np.array([0, -127, -1e30, -np.inf] * 4, np.float32)
    assert apply(isa, "exp2", ends, f32, f32, np.float32)[:4].tolist() == [1, 0, 0, 0]


def test_rounding_takes_ties_to_even(isa):
    x = np.arange(-64, 64, dtype=np.float32) / 4
    np.testing.assert_array_equal(apply(isa, "nearest_int", x, f32, i32, np.int32), np.rint(x))


class Sum(Record):
    count = vector.integer()
    factor = vector.real()
    numbers = vector.address(f32)


def sum_until_negative(k):
    arguments, total = Sum(k.pointer()), k.variable(f32)
    with k.loop(arguments.count) as i:
        row = (arguments.numbers + i * 3).load(3)
        k.leave_if(row.min() < 0)
        total.value += row.sum() * arguments.factor
    k.give(total.value.to(i64))


def test_records_loops_and_odd_widths(isa):
    numbers = np.array([1, 2, 3, 4, 5, 6, 7, -8, 9, 1, 1, 1], np.float32)
    assert compile_kernel(isa, sum_until_negative)(Sum.pack(count=4, factor=2.0, numbers=numbers)) == 42


def test_mixed_types_and_python_branches_are_refused(isa):
    k = Kernel(isa)
    with pytest.raises(TypeError, match="differ in type"):
        k.constant(f32, 1) + k.constant(i32, 1)
    with pytest.raises(TypeError, match=r"k\.when"):
        bool(k.integer() > 0)


def give(k, number):
    k.give(number)


def test_a_damaged_cached_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path))
    assert compile_kernel(vector.best_instruction_set(), give, 7)() == 7
    (path,) = (tmp_path / "kernels").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    monkeypatch.setattr(compiler, "_jit", compiler._jit.__wrapped__)  # as in a new process
    assert compiler._load.__wrapped__(vector.best_instruction_set(), give, 7)() == 7
    assert path.read_bytes() == whole


def test_an_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "file"))
    assert compile_kernel(vector.best_instruction_set(), give, 8)() == 8


def test_the_environment_caps_the_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("SKERRY_ISA", isa.name.upper())
    assert vector.best_instruction_set() is isa
    monkeypatch.setenv("SKERRY_ISA", "sse9")
    with pytest.raises(SkerryError, match=r"sse9.*avx2"):
        vector.best_instruction_set()

import math

from hypothesis import given
from hypothesis import strategies as st

from fuzz.languages.fusion.shrinking.solver import System, Tie


@given(
    st.lists(st.integers(1, 60), min_size=4, max_size=4), st.dictionaries(st.sampled_from("abcdsp"), st.integers(0, 70))
)
def test_shrinking_keeps_ties_floors_and_caps(numbers, caps):
    sizes = dict(zip("abcd", numbers, strict=True))
    sizes["s"] = sizes["a"] + sizes["b"]
    sizes["p"] = math.prod(sizes[name] for name in "scd")
    system = System(ties=[Tie("s", "ab"), Tie("p", "scd", product=True)])
    for name, size in sizes.items():
        system.add(name, size, floor=1)

    found = system.shrunk(caps)

    assert found["s"] == found["a"] + found["b"] and found["p"] == found["s"] * found["c"] * found["d"]
    for name, size in sizes.items():
        assert 1 <= found[name] <= min(size, max(caps.get(name, size), 2 if name in "sp" else 1))
    assert found == sizes or any(caps[name] < sizes[name] for name in caps)

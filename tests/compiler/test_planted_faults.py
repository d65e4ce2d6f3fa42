import pytest

from tests.benchmarks.planted_faults import FAULTS


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_benchmarks_faults_still_apply_to_the_source(fault):
    file, text = fault.planted()
    if file.suffix == ".py":
        compile(text, file, "exec")

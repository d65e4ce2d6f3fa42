import pytest

from tests.benchmarks.planted import planted_source
from tests.benchmarks.planted_faults import FAULTS


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_the_benchmarks_faults_still_apply_to_the_source(fault):
    source = planted_source(fault)
    if fault.file.endswith(".py"):
        compile(source, fault.file, "exec")

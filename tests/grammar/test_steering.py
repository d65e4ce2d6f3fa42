from fuser.ir import OPS
from fuzz.grammar import Limits, case_at
from fuzz.languages.fusion.features import features
from fuzz.steering import Steering


def test_a_snapshot_is_a_copy_and_ignores_order():
    counts = {"op:pad": 3, "op:cat": 9}
    steering = Steering.from_counts(counts)
    counts["op:pad"] = 100
    assert steering == Steering.from_counts({"op:cat": 9, "op:pad": 3})
    assert steering.boost("op:never") > steering.boost("op:pad") > 1 > steering.boost("op:cat")
    assert steering.boost("unknown:group") == 1


def count(wanted, steering):
    return sum(wanted(case_at(0, index, Limits(max_ops=8), steering)) for index in range(800))


def test_a_rare_op_is_favoured():
    def wanted(case):
        return "op:select" in features(case)

    steering = Steering.from_counts({f"op:{name}": 100 for name in OPS if name != "select"})
    assert count(wanted, steering) >= 2 * count(wanted, None) > 0


def test_a_rare_schedule_of_the_fuser_is_forced_more_often():
    def wanted(case):
        return case.options is not None and case.options.reduction == "outer"

    steering = Steering.from_counts({"schedule:inner": 500, "schedule:inner-persistent": 500, "schedule:outer": 2})
    assert count(wanted, steering) >= 2 * count(wanted, None) > 0

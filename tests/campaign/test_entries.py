import json
import math
import random
from dataclasses import replace

import pytest

from corpus.case import Case, SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.encoding import checked, decode_entry, encode_entry
from corpus.entry import Entry, EntryError
from corpus.jsontext import MAX_VALUES
from corpus.store import find_entries, read_entry, save_entry, write_entry
from fuser import DataType, DeviceProfile, FusionDefinition, Options
from fuser.ir import Node, Value
from fuzz.grammar import Limits, case_at
from tests.campaign.helpers import SAMPLES, chain

FROZEN = SAMPLES / "entry-v1.json"  # never regenerate: it stands for the files that users have


def every_form():
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1, 3], contiguity=[False, True], dtype=DataType.Half, stride_order=[0, 1])
        twin = fd.define_tensor(shape=[-1, 3], contiguity=[False, True], dtype=DataType.Half, stride_order=[0, 1])
        total = fd.define_tensor(shape=[], contiguity=[], dtype=DataType.Float)
        host = fd.define_tensor(shape=[], contiguity=[], dtype=DataType.Float, is_cpu=True)
        scale = fd.define_scalar(None, dtype=DataType.Double)
        padded = fd.ops.pad(fd.ops.cat([x, twin], dim=1), [1, -1], fd.define_scalar(-0.0))
        clamped = fd.ops.clamp(fd.ops.mul(padded, scale), fd.define_scalar(-math.inf), fd.define_scalar(0.1))
        variance, mean = fd.ops.var_mean(fd.ops.cast(clamped, dtype=DataType.Float), [1], correction=0)
        fd.add_output(fd.ops.reshape(variance, [fd.ops.size(x, 0), 1]), stride_order=[0, 1])
        fd.add_output(fd.ops.add(fd.ops.sum(mean), host), alias_input=total)
    strided = Values(kind="uniform", low=-1.5, high=2.0, seed=2**63, special=0.25)
    call = (
        TensorRecipe(dtype=DataType.Half, shape=(2, 3), strides=(1, 2), offset=1, values=strided),
        SameAs(0),
        TensorRecipe(dtype=DataType.Float, shape=(), strides=(), values=Values(kind="constant", low=math.inf)),
        TensorRecipe(dtype=DataType.Float, shape=(), strides=(), values=Values(kind="normal")),
        ScalarRecipe(0.1),
    )
    return Entry(
        Case(fd.program, (call,), Options(vector=2, persistent=False, profile=DeviceProfile(multiprocessors=2))),
        target="nvfuser",
        status="failing",
        signature="wrong-result: values (pad)",
        kind="wrong-result",
        message='output 0 is "off" by ½',
        title="a pad after a cat",
        origin={"source": "campaign", "seed": 7, "case": 12},
        environment={"torch": "2.13.0"},
        notes=("flaky",),
        details="first line\n  second line\n",
    )


def edited(change):
    document = json.loads(FROZEN.read_bytes())
    change(document)
    return json.dumps(document).encode()


def test_the_frozen_sample_still_means_the_same():
    assert read_entry(FROZEN) == every_form()


def test_an_entry_is_strict_json_with_one_op_a_line():
    text = encode_entry(every_form()).decode()
    assert json.loads(text, parse_constant=pytest.fail)["version"] == 1
    lines = [json.loads(line.rstrip(",")) for line in text.splitlines() if '"op":' in line]
    assert [line["op"] for line in lines] == [node.op for node in every_form().case.program.nodes]
    assert lines[1]["args"]["value"] == {"value": "-0.0", "dtype": "Double"}


def test_generated_cases_come_back_equal():
    for index in range(150):
        entry = Entry(case_at(1, index, Limits()))
        assert repr(checked(decode_entry(encode_entry(entry)))) == repr(entry)


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, -0.0, 5e-324, 2**63 - 1, True, 1.0])
def test_numbers_keep_their_type_and_sign(number):
    entry = Entry(replace(chain("neg"), calls=((ScalarRecipe(number),),)))
    assert repr(decode_entry(encode_entry(entry)).case.calls[0][0].value) == repr(number)


@pytest.mark.parametrize(
    "node",
    [
        Node("no_such_op", (Value(0), (1, 2)), (Value(1),)),
        Node("add", (Value(0),), (Value(1),)),
        Node("sum", (Value(9), DataType.Float, 0, None), ()),
    ],
)
def test_an_invalid_program_is_kept_as_it_is(node):
    case = chain("neg")
    entry = Entry(replace(case, program=replace(case.program, nodes=(node,))), status="invalid")
    assert repr(decode_entry(encode_entry(entry))) == repr(entry)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_windows_text_is_read(encoding):
    assert decode_entry(FROZEN.read_text("utf-8").replace("\n", "\r\n").encode(encoding)) == every_form()


def test_a_file_name_that_is_not_utf8_survives():
    entry = Entry(chain("neg"), origin={"file": "caf\udce9.txt"})
    assert decode_entry(encode_entry(entry)) == entry


DAMAGED = {
    "an empty file": b" \n",
    "not valid JSON at line 8": b"\n".join(FROZEN.read_bytes().splitlines()[:8]),
    "UTF-8 or UTF-16": b'{"title": "\xff"}',
    "nested at most": b"[" * 100_000,
    "at most 32 deep": b"[" * 40 + b"]" * 40,
    "expected an object": b"[1]",
    "'version' twice": b'{"version": 1, "version": 1}',
    'one of the strings "nan"': b'{"version": NaN}',
    "at most 400 digits": b"9" * 5000,
    r"newer format \(version 3\).*upgrade": b'{"version": 3, "anything": "else"}',
    'the key "calls"': edited(lambda document: document.pop("calls")),
    "status: expected one of passing": edited(lambda document: document.update(status="ok")),
    r"calls\[0\]\[0\]: .*'ofset'": edited(lambda document: document["calls"][0][0].update(ofset=1)),
    "at most 64 GiB": edited(lambda document: document["calls"][0][0].update(shape=[2**20, 2**20], strides=[2**20, 1])),
    r"2\*\*56 elements": edited(lambda document: document["calls"][0][0].update(shape=[2**40] * 2, strides=[0, 0])),
    "2 strides": edited(lambda document: document["calls"][0][0].update(strides=[1])),
    "an earlier input": edited(lambda document: document["calls"][0][1].update(same_as=1)),
    r"ops\[0\].op: expected an op": edited(lambda document: document["program"]["ops"][0].update(op="system")),
    "options: vector": edited(lambda document: document["options"].update(vector=3)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_entry_is_named_with_the_cause(cause, tmp_path):
    path = tmp_path / "damaged.json"
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(EntryError, match=f"damaged.json: .*{cause}"):
        read_entry(path)


def test_fuzzed_entries_give_a_result_or_a_clear_error():
    rng = random.Random(0)
    junk = [None, True, -1, 0, 2**64, 10**350, 0.5, "", "v1", "nan", "Null", "ComplexFloat", [], [[]], {}, {"value": 1}]

    def places(data):
        keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
        for key in keys:
            yield data, key
            yield from places(data[key])

    def mutate(document):
        parent, key = rng.choice(list(places(document)))
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = rng.choice(junk)

    read = refused = 0
    for round_ in range(2000):
        raw = bytearray(edited(mutate) if round_ % 4 else FROZEN.read_bytes())
        if round_ % 4 == 0:
            start = rng.randrange(len(raw))
            raw[start : start + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            entry = decode_entry(bytes(raw))
        except EntryError:
            refused += 1
        else:
            read += 1
            assert repr(decode_entry(encode_entry(entry))) == repr(entry)
    assert read > 200 and refused > 1000


def test_values_are_counted_before_they_are_parsed_and_not_inside_strings():
    with pytest.raises(EntryError, match="at most 4,000,000 keys and values"):
        decode_entry(b"[" + b"[]," * (MAX_VALUES // 2) + b"is never reached")
    entry = Entry(chain("neg"), message='"\\' + "," * (MAX_VALUES + 1))
    assert decode_entry(encode_entry(entry)) == entry


@pytest.mark.parametrize(
    "change",
    [
        {"origin": {"rate": math.nan}},
        {"origin": {"deep": json.loads("[" * 40 + "]" * 40)}},
        {"status": "unsure"},
        {"case": replace(chain("neg"), calls=chain("neg").calls * 1001)},
    ],
)
def test_an_entry_that_could_not_be_read_is_not_written(change, tmp_path):
    write_entry(Entry(chain("neg")), path := tmp_path / "entry.json")
    with pytest.raises(EntryError, match=r"entry\.json: not written"):
        write_entry(replace(Entry(chain("abs")), **change), path)
    assert read_entry(path) == Entry(chain("neg"))


def test_a_failure_of_very_many_lines_comes_back_whole():
    entry = Entry(chain("neg"), details="\n" * 200_001)
    assert decode_entry(encode_entry(entry)) == entry


def test_null_stands_for_an_optional_key_left_out():
    def change(document):
        document.update(title=None, notes=None, origin=None)
        document["calls"][0][3].update(offset=None)
        document["calls"][0][3]["values"].update(high=None)

    assert decode_entry(edited(change)) == replace(every_form(), title="", notes=(), origin={})


def test_the_work_that_a_short_entry_asks_for_is_bounded(monkeypatch):
    monkeypatch.setattr("corpus.fusion.validity.MAX_AXES", 100)
    case = chain(*["neg"] * 10)
    checked(Entry(replace(case, calls=case.calls * 50)))
    with pytest.raises(EntryError, match="at most 100 axes"):
        checked(Entry(replace(case, calls=tuple(chain(size=size).calls[0] for size in range(6)))))
    wide = replace(case.program, nodes=(Node("reshape", (Value(0), (1,) * 1001), (Value(1),)),))
    with pytest.raises(EntryError, match=r"ops\[0\].args.new_shape: expected at most 1,000 items"):
        checked(Entry(replace(case, program=wide)))
    with pytest.raises(EntryError, match="title: expected at most 1,000,000 characters"):
        checked(Entry(case, title="a" * 1_000_001))


def test_names_follow_content(tmp_path):
    entry = Entry(chain("neg"))
    path = save_entry(entry, tmp_path / "new")
    assert save_entry(replace(entry, environment={"torch": "3"}), tmp_path / "new") == path
    others = [replace(entry, case=chain("abs")), replace(entry, target="nvfuser"), replace(entry, signature="x")]
    paths = [save_entry(other, tmp_path / "new") for other in others]
    assert find_entries(tmp_path) == sorted([path, *paths]) and len({path, *paths}) == 4


def test_a_failed_write_leaves_the_old_entry_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "entry.json"
    write_entry(Entry(chain("neg")), path)

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*entry\.json"):
        write_entry(Entry(chain("abs")), path)
    assert read_entry(path) == Entry(chain("neg"))
    assert list(tmp_path.iterdir()) == [path]

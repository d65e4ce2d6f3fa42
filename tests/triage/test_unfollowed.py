"""Whatever Python a script holds, the importer gives the program that Python gives, or says that it cannot.

Each script is run by Python itself for the truth. In the tables, `|` at the start of a line begins the next piece.
"""

import re
import textwrap

import pytest
import torch

from corpus.importer import import_report
from fuser import FusionDefinition
from tests.triage.support import case_of, only, run_script

HEAD = "import collections, contextlib, functools, operator, sys\nimport torch\nfrom fuser import FusionDefinition\n"
# A true condition that the importer cannot know, and a function that it cannot follow.
HEAD += "maybe = sys.maxsize > 0\nrun = operator.call\n"


def pieces(table):
    return [textwrap.dedent(f" {piece}").strip() for piece in re.split(r"(?m)^\|", table)[1:]]


# After each, `n * sizes["n"] * dims[-1]` is no longer 4 * 4 * 4.
PRELUDES = pieces("""
| match "large":
      case "small": sizes = {"n": 2}
      case "large": sizes = {"n": 8}
| match 8:
      # any
      case n: pass
| match [1, 8]:
      case [_, *dims]:
          pass
| match {"n": 8}:
      case {**sizes}: pass
| match (
      sizes
  ):
      case dict() as alias if alias.update(n=8): pass
| sizes.update(n=8)
| sizes.update({"n": 8})
| sizes.update([("n", 8)])
| sizes.update(zip("n", [8]))
| sizes.pop("n"); sizes.setdefault("n", 8)
| sizes.__setitem__("n", 8)
| dict.update(sizes, n=8)
| operator.setitem(sizes, "n", 8)
| getattr(sizes, "update")(n=8)
| sizes |= {"n": 8}
| alias = sizes
  alias |= {"n": 8}
| sizes = sizes | {"n": 8}
| sizes = {**sizes, "n": 8}
| sizes = {key: 8 for key in sizes}
| sizes.update(m=8)
  n = sizes.get("m", 4)
| sizes.update(m=8)
  n = 8 if "m" in sizes else 4
| sizes.update(m=8)
  for _ in sizes: n += 1
| get = sizes.get
  sizes.update(n=8)
  n, sizes = get("n"), {"n": 4}
| n = {"m": 8}.get("m" if maybe else "k", 4)
| del dims[-1]
| del dims[1:]
  n, dims = n + len(dims), [4]
| del sizes["n"]
  sizes = {"n": sizes.get("n", 8)}
| sum = lambda _: 4
  del sum
  n = sum([8])
| dims.sort()
| dims.remove(4)
| dims.reverse()
| dims[::-1] = dims
| dims += (size for size in [8])
| dims += map(int, "8")
| dims *= 2; dims.pop()
| dims.insert(len("ab"), 8)
| list.append(dims, 8)
| n = [*map(int, "12"), 8, 4][2]
| n = 4 + [1, int("1" if maybe else "2")].count(1) - 1
| (n := 8)
| [(n := size) for size in [8]]
| any((n := size) for size in [8])
| {(n := 8)}
| f"{(n := 8)}"
| print(f"{dims.pop()}", file=sys.stderr)
| assert dims.pop()
| not dims.pop()
| n; n = 8
| maybe and dims.pop()
| dims.pop() if maybe else None
| {dims.pop() for _ in [0]}
| [dims.pop() for _ in "a"]
| other = [0, 0]
  other[dims.pop() - 4] += 1
| try:
      int("x")
  except ValueError:
      n = 8
| try: import not_installed
  except ImportError: n = 8
| n = 8
  try:
      {}["key"]
      n = 4
  except KeyError:
      pass
| n = 8
  try:
      raise ValueError
      n = 4
  except ValueError:
      pass
| def fail():
      raise ValueError
  try:
      fail()
  except ValueError:
      dims.pop()
  else:
      n = 4
| try:
      raise ExceptionGroup("", [ValueError()])
  except* ValueError:
      n = 8
| def change():
      try:
          return 1
      finally:
          dims.pop()
  change()
| def pick():
      try:
          return {}["key"] and 4
      except KeyError:
          return 8
  n = pick()
| n = 8
  with contextlib.suppress(KeyError):
      {}["key"]
      n = 4
| with contextlib.nullcontext(sizes) as alias:
      alias["n"] = 8
| class Changer:
      def __enter__(self): pass
      def __exit__(self, *_):
          global n
          n = 8
  with Changer():
      n = 4
| @contextlib.contextmanager
  def changing():
      yield
      sizes["n"] = 8
  with changing():
      sizes = {"n": 4}
| if maybe: n = 8
| if not maybe:
      pass
  elif maybe:
      dims.pop()
| if maybe:
      from math import e as n
      n = int(n)
| def pick(): return 4
  if maybe:
      def pick(): return 8
  n = pick()
| alias = {"n": 4}
  if maybe:
      alias = sizes
  alias["n"] = 8
| alias = sizes
  if not maybe:
      alias = {}
  alias["n"] = 8
| [{}, sizes][maybe]["n"] = 8
| (sizes if maybe else {})["n"] = 8
| (sizes or maybe)["n"] = 8
| ({"all": sizes} | {})["all"]["n"] = 8
| max([dims], key=len).pop()
| sorted([dims])[0].pop()
| first, *_ = iter([dims])
  first.pop()
| kept = collections.deque([sizes])
  sizes["n"] = 4
  kept[0]["n"] = 8
| kept = collections.UserDict()
  kept["all"] = sizes
  kept["all"]["n"] = 8
| nested = {"all": [sizes]}
  run(lambda given: given["all"][0].update(n=8), nested)
| for _ in "a": n = 8
| for n in map(int, "8"): pass
| for size in [8, 4]:
      n = size
      if maybe: break
| for size in [8, 4]:
      if maybe and size == 4: continue
      n = size
| for _ in [0]:
      if not maybe:
          break
  else:
      n = 8
| n = 8
  while True:
      if maybe:
          break
      n = 4
      break
| while n < 8 and maybe:
      n += 1
| while not maybe:
      pass
  else:
      n = 8
| for size in dims:
      if size == 4: dims.append(8)
      n = size
  dims = [4]
| for at, size in enumerate(dims):
      dims[-1] = 8
      n = size
  dims = [4]
| def pick():
      if maybe:
          return 8
      return 4
  n = pick()
| def pick():
      for _ in [0]:
          with torch.no_grad():
              if maybe: return 8
      return 4
  n = pick()
| n = 8
  def change():
      global n
      if maybe:
          return
      n = 4
  change()
| def change():
      global n
      n = 8
  if maybe: change()
| def change():
      global n
      if maybe: n = 8
  change()
| def outer():
      own = 4
      def inner():
          nonlocal own
          own = 8
      run(inner)
      return own
  n = outer()
| def change():
      global n
      from math import e as n
  change()
  n = int(n)
| def inner(): dims.pop()
  def outer(): inner()
  run(outer)
| def change(given=dims): given.pop()
  run(change)
| def change(*given): given[0].pop()
  change(*iter([dims]))
| def pick(**options): return n
  n = 8
  n = pick(n=4)
| run(dims.pop)
| run(functools.partial(operator.setitem, sizes, "n", 8))
| list(map(lambda _: dims.pop(), [0]))
| sorted([0], key=lambda _: dims.pop())
| later = map(lambda _: dims.pop(), [0])
  dims = [2, 4]
  list(later)
| kept = collections.deque()
  kept.append(lambda: dims.pop())
  dims = [2, 4]
  kept[0]()
| if maybe:
      def change():
          global n
          n = 8
  n = 4
  change()
| def now(function): function()
  @now
  def change(): dims.pop()
| @run
  def change(): dims.pop()
| def doubled(function): return lambda: 2 * function()
  @functools.cache
  @doubled
  def pick(): return 4
  n = pick()
| @functools.cache
  def pick(): return n
  n = 8
  pick()
  n = 4
  n = pick()
| torch.no_grad()(lambda: dims.pop())()
| def steps():
      yield
      dims.pop()
  for _ in steps(): pass
| n = 8
  def steps():
      global n
      n = 4
      if n:
          yield 1
  steps()
| def steps():
      global n
      n = 8
      yield
  later = steps()
  n = 4
  next(later)
| later = (n for _ in [0])
  n = 8
  (n,) = later
| dims.append(8)
  unused = (dims.pop() for _ in [0])
| pairs = zip([4], [4])
  list(pairs)
  n = 8 - 4 * len(list(pairs))
| view = sizes.values()
  sizes["n"] = 8
  n, sizes = sum(view), {"n": 4}
| import asyncio
  async def change():
      await asyncio.sleep(0)
      dims.pop()
  asyncio.run(change())
| n = 8
  async def never():
      global n
      n = 4
| class Config: n = 4
  setattr(Config, "n", 8)
  n = Config.n
| class Config: n = 4
  class Child(Config): pass
  Config.n = 8
  n = Child().n
| class Config: n = 4
  config = Config()
  setattr(config, "n", 8)
  n = config.n
| class Config: n = 4
  config = Config()
  vars(config)["n"] = 8
  n = config.n
| class Config: n = 4
  config = Config()
  config.__dict__.update(n=8)
  n = config.n
| class Config: n = 8
  config = Config()
  config.n = 4
  del config.n
  n = config.n
| class Body:
      match 1:
          case 1: dims.pop()
| class A: n = 8
  class B: n = 4
  class C(A, B): pass
  n = C.n
| n = 8
  class Config:
      n = 4
      def pick(self): return n
  n = Config().pick()
| class Doubling:
      def __setattr__(self, name, value): object.__setattr__(self, name, 2 * value)
  config = Doubling()
  config.n = 4
  n = config.n
| class Empty:
      def __bool__(self): return False
  n = 4 if Empty() else 8
| class Base:
      def __init__(self): self.n = 8
  class Child(Base):
      def __init__(self):
          self.n = 4
          super().__init__()
  n = Child().n
| import dataclasses
  @dataclasses.dataclass
  class Config:
      n: int = 4
  n = Config(8).n
| import typing
  class Config(typing.NamedTuple):
      n: int = 4
  n = Config(8).n
| class Config:
      @property
      def n(self): return dims.pop()
  _ = Config().n
| import types
  config = types.SimpleNamespace(all=sizes)
  config.all["n"] = 8
| e = 4
  from math import *
  n = int(e)
| from math import *
  n = floor(8.5)
| from string import digits as n
  n = len(n)
| exec("n = 8")
| exec("m = 8")
  n = m
| eval("dims.pop()")
| globals()["n"] = 8
| globals().update(n=8)
| import builtins; builtins.exec("n = 8")
| vars()["n"] = 8
| names = globals()
  n = 4
  names["n"] = 8
| def change(): globals()["n"] = 8
  run(change)
| sys._getframe().f_globals["n"] = 8
| (lambda: 0).__globals__["n"] = 8
| sizes = dict(sizes, n=8)
| for sizes["n"] in [8]: pass
| n \\
      = 8
| dims \\
      .pop()
| (
      dims
      .pop()
  )
| if (
      n
      > 2
  ):
      n = 8
| n = 8
  text = '''
  n = 4
  '''
| n = 8
  if n < 0:
  # a comment at the margin
      n = 4
| n = 8
  if n < 0:
      n
      ...
      n = 4
| if n < 0:
      pass
  else:
      dims
      n = 8
| dims[dims.pop() - 4]
| 1 + dims.pop()
| lambda _=dims.pop(): 0
| n = 8 if [] is not [] else 4
| n = 8
  def local():
      if maybe: n = 4
  local()
| for n in [8]:
      try:
          continue
      finally:
          pass
      n = 4
| def outer():
      own = [4]
      def inner(): own[0] = 8
      if maybe: inner()
      return own[0]
  n = outer()
| def make():
      own = 4
      def change():
          nonlocal own
          own = 8
      return change, lambda: own
  change, read = make()
  run(change)
  n = read()
| def attributed(): pass
  attributed.all = sizes
  attributed.all["n"] = 8
| class Config:
      def change(self): self.n = 8
  config = Config()
  config.n = 4
  run(config.change)
  n = config.n
| class Config:
      def __init__(self, n): self.n = n
      @staticmethod
      def pick(n=4): return 8 if n == 4 else 4
  n = Config(4).pick()
| class Config:
      def __call__(self): dims.pop()
  Config()()
| class Config:
      n = 4
      def pick(self): return self.n
  config = Config()
  type(config).n = 8
  n = config.pick()
| import copy
  copy.copy([dims])[0].pop()
| import heapq; heapq.heapify(dims)
| name: dims.pop()
| name: dims.pop() = 3
| def annotated(given: dims.pop()): pass
| def annotated() -> dims.pop(): pass
| -dims.pop()
| - dims.pop()
| def change():
      ~dims.pop()
  change()
| if maybe:
      name: dims.pop()
| n = 8
  text = \"""
  it's in '''
  n = 4
  \"""
| class Loud:
      def __repr__(self): return str(dims.pop())
  print(Loud())
""")

# Each stands between `x = fd.define_tensor(...)` and `fd.add_output(x)`.
STEPS = pieces("""
| run(fd.add_output, fd.ops.neg(x))
| run(lambda given: given.add_output(x), fd)
| run(lambda given: given[0].add_output(x), [fd])
| run(lambda given: given.neg(x), fd.ops)
| getattr(fd, "add_output")(x)
| add = fd.add_output
  list(map(add, [x]))
| def more(): fd.add_output(x)
  if maybe: more()
| alias = fd
  match 1:
      case 1: alias.add_output(x)
| x = functools.reduce(fd.ops.add, [x, x])
| fd.add_output(*iter([x]))
| try:
      int("x")
  except ValueError:
      x = fd.ops.neg(x)
| for _ in range(3):
      x = fd.ops.neg(x)
      if maybe: break
| def more():
      if maybe: return
      fd.add_output(x)
  more()
| exec("fd.add_output(x)")
| def twice(function): return lambda fd, x: function(fd, function(fd, x))
  @functools.cache
  @twice
  def step(fd, x): return fd.ops.neg(x)
  x = step(fd, x)
""")

# After each, `inputs` is no longer one tensor of ones of shape [2, 3].
INPUTS = pieces("""
| t.set_(torch.ones(4, 5))
| t.resize_as_(torch.ones(4, 5))
| t.resize_(*map(int, "45"))
| t.unsqueeze_(0).squeeze_(int("0" if maybe else "1")).t_()
| t.data = torch.ones(4, 5).abs()
| setattr(t, "data", torch.ones(4, 5))
| torch.Tensor.t_(t)
| run(t.t_)
| torch.ops.aten.t_.default(t)
| if maybe: t.t_()
| torch.ones(3, 2, out=t)
| torch.neg(t.clone(), out=t)
| (t if maybe else None).t_()
| torch.as_tensor(t).t_()
| t.conj().data = torch.ones(4, 5)
| torch.utils.swap_tensors(t, torch.ones(4, 5))
| t.mul_(2)
| t **= 0.0; t -= t
| t[0] = 2
| t[maybe] += 1
| t.chunk(2)[0].zero_()
| torch.chunk(t, 2)[0][:] = 0
| t.numpy()[0] = 2
| torch.nn.ReLU(inplace=True)(t.neg_())
| inputs[0 if maybe else 1] = torch.ones(4, 5)
| inputs.__setitem__(0, torch.ones(4, 5))
| if maybe: inputs = [torch.ones(4, 5)]
| shape = [2, 3]
  shape.sort(reverse=True)
  inputs = [torch.ones(shape)]
""")


def fusion(shape="[-1, -1]", steps="pass"):
    body = f"x = fd.define_tensor({shape})\n{steps}\nfd.add_output(x)\n"
    return f"with FusionDefinition() as fd:\n{textwrap.indent(body, '    ')}"


def imported_or_refused(script):
    """The one result, if it is imported; None if it is refused as it should be."""
    result = only(script)
    if result.status == "imported":
        return result
    assert result.status == "unsupported", result.notes
    line = int(re.fullmatch(r"line (\d+): .{10,}", result.notes[0])[1])
    assert HEAD.count("\n") - 1 <= line <= script.count("\n")
    return None


@pytest.mark.parametrize("prelude", PRELUDES)
def test_what_changes_a_size_is_followed_or_refused(prelude):
    script = f"{HEAD}n, sizes, dims = 4, {{'n': 4}}, [8, 4]\n{prelude}\n" + fusion("[n * sizes['n'] * dims[-1]]")
    truth = run_script(script)["fd"].program
    assert truth.inputs[0].shape != (64,)
    if result := imported_or_refused(script):
        assert result.entry.case.program == truth


@pytest.mark.parametrize("steps", STEPS)
def test_what_adds_to_a_definition_is_followed_or_refused(steps):
    script = HEAD + fusion(steps=steps)
    if result := imported_or_refused(script):
        assert result.entry.case.program == run_script(script)["fd"].program


@pytest.mark.parametrize("change", INPUTS)
def test_what_changes_an_input_is_followed_or_refused_or_noted(change, monkeypatch):
    monkeypatch.setattr(FusionDefinition, "execute", lambda *_: None)
    script = f"{HEAD}{fusion()}t = torch.ones(2, 3)\ninputs = [t]\n{change}\nfd.execute(inputs)\n"
    (truth,) = run_script(script)["inputs"]
    assert not truth.equal(torch.ones(2, 3))
    if result := imported_or_refused(script):
        (recipe,) = result.entry.case.calls[0]
        assert (recipe.shape, recipe.strides) == (truth.shape, truth.stride())
        assert re.fullmatch(r"input 0: what line \d+ (may write|writes) into it is left out", *result.notes)


@pytest.mark.parametrize(
    "script",
    [
        f"match 1:\n    case 1:\n{textwrap.indent(fusion(), ' ' * 8)}",
        f"for n in map(int, '8'):\n{textwrap.indent(fusion('[n]'), '    ')}",
        f"def main(n=4):\n{textwrap.indent(fusion('[n]'), '    ')}run(main, 8)\n",
        f"n = 4\ndef main():\n{textwrap.indent(fusion('[n]'), '    ')}n = 8\nrun(main)\n",
        "def define(fd, n=4):\n    fd.add_output(fd.define_tensor([n]))\n"
        "with FusionDefinition() as fd:\n    if maybe: define(fd, 8)\n",
        "if maybe: torch.set_default_dtype(torch.half)\n" + fusion(steps="fd.from_pytorch(torch.ones(2))"),
        "import math\nmath.pi = 3\n" + fusion(steps="x = x * math.pi"),
    ],
)
def test_a_definition_that_is_reached_in_a_way_not_followed_is_refused(script):
    assert imported_or_refused(HEAD + script) is None


HARMLESS = pieces("""
| print(f"{inputs[0].shape} of {shape!r}", *inputs)
| expected = torch.nn.functional.relu(inputs[0] @ inputs[0].T).sum(shape[:0]).add(inputs[0][0, 0])
| torch.testing.assert_close(torch.cat(inputs), inputs[0].abs())
| assert inputs[0].is_cuda and len(shape) == 2
| assert isinstance(inputs[0], torch.Tensor) and all(size > 0 for size in shape)
| for module in model.eval().modules(): module.reset()
| inputs[0].data.t_()
| inputs[0].resize_(2, 3)
| from nvfuser import *
| logging.info(str(shape))
| with torch.no_grad(), torch.cuda.nvtx.range("step"):
      total = inputs[0].sum()
| try:
      from nvfuser import FusionDefinition
  except ImportError:
      from nvfuser_direct import FusionDefinition
| def eager(inputs):
      shape = inputs[0].shape
      return shape
  thunder.jit(eager)
| match other:
      case 1: unused = 2
| Thanks! The inputs (and shape) are the same, see inputs[0].
""")


@pytest.mark.parametrize("harmless", HARMLESS)
def test_what_changes_nothing_costs_nothing(harmless):
    before, after = f"{HEAD}shape = [2, 3]\ninputs = [torch.ones(shape)]\n", f"{fusion('shape')}fd.execute(inputs)\n"
    result = only(f"{before}{harmless}\n{after}")
    assert (result.status, result.notes) == ("imported", ())
    assert result.entry.case == case_of(before + after)


@pytest.mark.parametrize("method", ["explain", "precompile", "repro_script_for", "scheduled_fusion_ir_for"])
def test_a_finished_definition_only_reads_the_inputs_that_it_is_shown(method):
    before, after = f"{HEAD}{fusion()}inputs = [torch.ones(2, 3)]\n", "fd.execute(inputs)\n"
    assert case_of(f"{before}print(fd.{method}(inputs))\n{after}") == case_of(before + after)


def test_inputs_that_the_report_gives_are_never_made_up():
    assert not imported_or_refused(
        f"{HEAD}{fusion()}inputs = [torch.ones(2, 3)]\nundefined(inputs)\nfd.execute(inputs)"
    )


def test_a_check_for_a_gpu_is_passed():
    body = f"if not maybe:\n    return\n{fusion('[4]')}fd.execute([torch.ones(4)])\n"
    script = f"{HEAD}import pytest\n@pytest.mark.slow\ndef test_it():\n{textwrap.indent(body, '    ')}"
    assert [(result.status, result.notes) for result in import_report(script.encode())] == [("imported", ())]


@pytest.mark.parametrize("later", ["run(print, inputs)\nfd.execute(inputs)", "for _ in 'ab':\n    fd.execute([])"])
def test_a_later_call_that_is_not_known_is_left_out_and_noted(later):
    result = only(f"{HEAD}{fusion()}inputs = [torch.ones(2, 3)]\nfd.execute(inputs)\n{later}")
    assert len(result.entry.case.calls) == 1
    assert result.notes[0].startswith("the call on line 13 is left out (line ")

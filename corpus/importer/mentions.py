"""What a piece of code could reach if it ran, as far as its names tell."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from corpus.importer.limits import Progress
from corpus.importer.statements import Statement
from corpus.importer.values import Function

Code = Sequence[Statement] | ast.AST

# Through these names and attributes, code reaches variables that it does not name.
REFLECTIVE = frozenset({"exec", "eval", "globals", "locals", "vars"})
_REFLECTIVE_ATTRIBUTES = frozenset({"f_globals", "f_locals", "__globals__", "__main__", "*"})
_REFLECTIVE_MODULES = {"sys": {"modules"}, "builtins": REFLECTIVE}  # elsewhere, as in `model.eval()`, these are not
# These only look at their arguments.
LOOKING = frozenset({"all", "any", "format", "hasattr", "isinstance", "len", "print", "repr", "str", "type"})
# Text that is no Python, but starts as if it assigned to a name or changed what the name holds.
CHANGING = re.compile(r"[-+~]?(\w++)(?: *+[-+*/|&^%@<>]{0,2}=(?!=)|\[[^=]{1,200}\] ?\S{0,2}=(?!=)|\.\w++\()")
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_ACTING = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Lambda)
_PASSIVE = (ast.Expr, ast.If, ast.Assert, ast.Pass, ast.Raise, ast.Try, ast.Break, ast.Continue)


@dataclass(eq=False)
class Mentions:
    used: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    shared: dict[str, bool] = field(default_factory=dict)  # declared global (True) or nonlocal
    attributes: set[str] = field(default_factory=set)
    kinds: set[type[ast.AST]] = field(default_factory=set)
    reflects: bool = False  # through an attribute or an import
    acts: bool = False  # whether it does more than read and print

    @property
    def defers(self) -> bool:
        """Whether it makes code that may run later."""
        return not self.kinds.isdisjoint(_DEFERRED)


def mentions(code: Code, progress: Progress) -> Mentions:
    found = Mentions()
    for node in _nodes(code):
        progress.spend()
        found.kinds.add(type(node))
        found.acts = found.acts or _acts(node)
        found.reflects = found.reflects or reflects(node)
        match node:
            case ast.Name(id=name, ctx=context):
                (found.used if isinstance(context, ast.Load) else found.bound).add(name)
            case ast.AugAssign(target=ast.Name(id=name)):
                found.used.add(name)
            case ast.Attribute(attr=name):
                found.attributes.add(name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                found.shared |= dict.fromkeys(names, isinstance(node, ast.Global))
            case ast.alias(name=name):
                found.bound.add(node.asname or name.partition(".")[0])
                found.attributes.add(name)
            case _ if own := getattr(node, "name", None) or getattr(node, "rest", None):  # def, class, except, case
                found.bound.add(own)
    return found


def of_function(function: Function, progress: Progress) -> Mentions:
    """Without the function's own variables. One that is not plainly its own counts as outer, which is safe."""
    found = mentions(body := function.body, progress)
    own = {node.arg for node in ast.walk(function.parameters) if isinstance(node, ast.arg)}
    pending = [] if isinstance(body, ast.AST) else list(body)
    while pending:
        statement = pending.pop()
        if isinstance(node := statement.node, ast.Assign | ast.With):
            targets = node.targets if isinstance(node, ast.Assign) else [item.optional_vars for item in node.items]
            own |= {target.id for target in targets if isinstance(target, ast.Name)}
        pending += [] if isinstance(node, _DEFERRED) else statement.inner()
    for inner in ast.walk(body) if isinstance(body, ast.GeneratorExp) else ():
        if isinstance(inner, ast.NamedExpr):
            found.shared[inner.target.id] = False
    found.used -= own - found.shared.keys()
    found.bound &= found.shared.keys()
    return found


def reflects(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute) and node.attr in _REFLECTIVE_MODULES.get(getattr(node.value, "id", ""), ()):
        return True
    return (getattr(node, "attr", None) or getattr(node, "name", None)) in _REFLECTIVE_ATTRIBUTES


def _acts(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) not in LOOKING
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    return isinstance(node, _ACTING) or (isinstance(node, ast.stmt) and not isinstance(node, _PASSIVE))


def _nodes(code: Code) -> Iterator[ast.AST]:
    if isinstance(code, ast.AST):
        yield from ast.walk(code)
        return
    for statement in (inner for outer in code for inner in outer.walk()):
        for node in filter(None, (statement.node, *statement.decorators, *statement.asides)):
            yield from ast.walk(node)
        if statement.node is None and (changed := CHANGING.match(statement.text)):
            yield from ast.walk(ast.Call(ast.Name(changed[1], ast.Load()), [], []))
            if statement.text[changed.end(1)] not in ".[":
                yield ast.Name(changed[1], ast.Store())

"""Builds a tree of statements from lines that mix code with prose.

Each logical line is parsed alone, and blocks are rebuilt from indentation. So a sentence between two halves of a
script, or a line that was cut, spoils nothing but itself.
"""

import ast
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest

from corpus.importer.limits import MAX_NESTING, MAX_TOKENS, LimitError
from corpus.importer.lines import RECORDING, Line

# A string that never closes takes the rest of its line, which keeps the scan linear.
_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?|#.*|[()\[\]{}]""")
_WORD_OR_SIGN = re.compile(r"\w+|\S")
# No statement starts with two words unless one is a keyword.
_SENTENCE = re.compile(r"(?!not |lambda )\w++ ++(?!(?:and|or|if|in|is|not)\b)\w")
_PROSE = re.compile(r"[\s`]{0,20}[A-Za-z\[`]|\. |\.$")
_KEYWORD = re.compile(
    r"(?:def|class|with|for|while|if|import|from|return|break|continue|pass|raise|try|async|del|yield|await)\b|\.\.\.$"
)
# Statements that need no bracket or `=`. At the margin they are more likely prose, such as "global memory".
_INNER_KEYWORD = re.compile(r"(?:global|nonlocal|assert) ")
_CLAUSE = re.compile(r"(elif|else|except|finally)\b")
_GLUED_START = re.compile(r"(?:def \w+\(|with (?:\w+\.)?FusionDefinition\(|from [\w.]+ import |import torch|inputs = )")
_GLUED_END = re.compile(r"\.(?:execute|add_output)\(|^inputs = \[")
_FUSION = re.compile(rf"{RECORDING.pattern}|FusionDefinition|\.execute\(")
# Behind a diff's sign, a bullet or an arrow.
_MARKED_CALL = re.compile(r"[^\w\s`]{1,4}+\s*+(?:[\w, ]+= *)?\w+\.(?:[oO]ps\.|define_|add_output)")
_TRIPLE_QUOTES = ('"""', "'''")
# What must stand before and after a line that is no statement on its own, for Python's parser to take it.
_SETTINGS = {
    "match": ("", "\n case _: pass"),
    "case": ("match _:\n ", ""),
    "except": ("try: pass\n", ""),
    "@": ("", "\ndef _(): pass"),
}
_FRAGMENT = re.compile(r"(?:match|case|except)\b|@")
_MAX_LENGTH = 2**21
_SHARED_TEXT = 300
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SUITES = (*_FUNCTIONS, *_LOOPS, ast.ClassDef, ast.With, ast.AsyncWith, ast.If, ast.Try, ast.TryStar)  # with a `body`
_EFFECTS = (ast.Call, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
_BLOCKS = (*_SUITES, ast.Match)


@dataclass(slots=True)
class Statement:
    """`node` is None for text that is no Python; `problem` then says why. A block's own statements are in `body`."""

    line: int
    indent: int
    text: str
    node: ast.stmt | None = None
    problem: str = ""
    cut: bool = False
    body: list["Statement"] = field(default_factory=list)
    orelse: list["Statement"] = field(default_factory=list)
    handlers: list["Statement"] = field(default_factory=list)
    final: list["Statement"] = field(default_factory=list)
    decorators: Sequence[ast.expr] = ()
    asides: Sequence[ast.expr] = ()  # what Python would run, though it reads as a type, as prose or as a diff
    about_fusion: bool = False  # whether it, or anything inside it, defines or runs one
    yields: bool = False
    reached: bool = False  # by the interpreter

    def inner(self) -> list["Statement"]:
        return self.body + self.orelse + self.handlers + self.final

    def walk(self) -> Iterator["Statement"]:
        pending = [self]
        while pending:
            yield (statement := pending.pop())
            pending += statement.inner()

    def jumps(self) -> set[type[ast.AST]]:
        """The kinds of `return`, `break` and `continue` inside it that lead out of it."""
        found: set[type[ast.AST]] = set()
        pending = [(self, False)]
        while pending:
            statement, in_loop = pending.pop()
            if isinstance(node := statement.node, ast.Return if in_loop else ast.Return | ast.Break | ast.Continue):
                found.add(type(node))
            elif not isinstance(node, _FUNCTIONS):
                pending += [(inner, in_loop or isinstance(node, _LOOPS)) for inner in statement.body]
                pending += [(inner, in_loop) for inner in statement.inner()[len(statement.body) :]]
        return found


def parse(lines: Sequence[Line]) -> list[Statement]:
    """Raises LimitError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # prose is full of invalid escapes and literals
        return _Tree().build(list(_logical_lines(lines)))


def _logical_lines(lines: Sequence[Line]) -> Iterator[Statement]:
    ends, heights = _bracket_spans(lines)
    quoted = {quotes: [at for at, line in enumerate(lines) if quotes in line.text] for quotes in _TRIPLE_QUOTES}
    position = tokens = 0
    while position < len(lines):
        first, end = lines[position], ends[position]
        statement = Statement(first.number, first.indent, first.text, problem="it is not valid Python")
        if unclosed := [quotes for quotes in _TRIPLE_QUOTES if first.text.count(quotes) % 2]:
            closers = quoted[min(unclosed, key=first.text.find)]
            end = closers[bisect_right(closers, position)] if closers[-1] > position else end
        while end is not None and end + 1 < len(lines) and end - position < 100 and lines[end].text.endswith("\\"):
            end = ends[end + 1]
        if first.text.startswith("#"):
            position += 1
            continue
        if heights[position] > MAX_NESTING:
            statement.problem = f"its brackets nest deeper than the limit of {MAX_NESTING}"
        elif end is None:
            statement.problem, statement.cut = "it is cut off: a bracket never closes", True
        elif _may_be_code(statement):
            text = _joined(lines[position : end + 1])
            # Lines that are no Python together are tried again without the first, and count again.
            tokens += len(_WORD_OR_SIGN.findall(text, 0, _MAX_LENGTH))
            _check_tokens(tokens, first)
            if parsed := _parsed(statement, text):
                yield from parsed
                position = end + 1
                continue
        yield statement
        position += 1


def _check_tokens(count: int, line: Line) -> None:
    if count > MAX_TOKENS:
        cause = f"the code has more names, numbers and signs than the limit of {MAX_TOKENS:,}"
        raise LimitError(f"line {line.number}: {cause}")


def _joined(lines: Sequence[Line]) -> str:
    """With blank lines restored, so that the parser's line numbers count from the first."""
    gaps = (min(max(line.number - before.number, 1), 100) for before, line in pairwise(lines))
    return lines[0].text + "".join("\n" * gap + line.text for gap, line in zip(gaps, lines[1:], strict=True))


def _bracket_spans(lines: Sequence[Line]) -> tuple[list[int | None], list[int]]:
    """For each line, where the brackets that it opens have all closed, and how deep they go. One pass."""
    ends: list[int | None] = list(range(len(lines)))
    heights = [0] * len(lines)
    opened: list[list[int]] = []  # [line, height of what it holds]
    count = 0
    for position, line in enumerate(lines):
        tokens = _TOKEN.findall(line.text)
        _check_tokens(count := count + len(tokens), line)
        for token in tokens:
            if token in "([{":
                opened.append([position, 1])
            elif token in ")]}" and opened:
                start, height = opened.pop()
                ends[start], heights[start] = position, max(heights[start], height)
                if opened:
                    opened[-1][1] = max(opened[-1][1], height + 1)
    for start, _ in opened:
        ends[start] = None
    for position in reversed(range(len(lines))):  # as in `], [`, the closing line may open more
        if (end := ends[position]) is not None and end > position:
            ends[position] = ends[end] if ends[end] is not None else end
    return ends, heights


def _may_be_code(statement: Statement) -> bool:
    text = statement.text
    if _KEYWORD.match(text) or _FRAGMENT.match(text) or _CLAUSE.match(text) or _GLUED_START.search(text, 1, 1000):
        return True
    if _INNER_KEYWORD.match(text):
        return bool(statement.indent) or any(sign in text for sign in "[(=")
    return not _SENTENCE.match(text) and (any(sign in text for sign in "[(=\\") or text.startswith(_TRIPLE_QUOTES))


def _parsed(statement: Statement, text: str) -> list[Statement]:
    """The statements that `text` spells, without prose glued to either end; none if it is no code."""
    if (fragment := _FRAGMENT.match(text)) and (parsed := _fragment(statement, fragment[0], text)):
        return [parsed]
    if clause := _CLAUSE.match(text):
        rest = text[clause.end() :]
        if clause[1] != "elif" and not rest.lstrip().startswith(":"):
            return []
        return _statements(statement, _parse(f"if{rest}" if clause[1] == "elif" else f"if True{rest}", statement), text)
    for attempt in _without_prose(text):
        nodes = _parse(attempt, statement)
        if any(map(_does_something, nodes)):
            if not text.startswith(attempt[:8]):
                statement.indent = 0
            return _statements(statement, nodes, attempt)
        if asides := [aside for node in nodes for aside in _asides(node)]:
            statement.asides, statement.problem = asides, "it may be Python, or else prose or a line of a diff"
    return []


def _fragment(at: Statement, word: str, text: str) -> Statement | None:
    """A decorator, or the header of a `match`, `case` or `except`."""
    before, after = _SETTINGS[word]
    nodes = _parse(f"{before}{text}{after}", at) or _parse(f"{before}{text}\n  pass", at)
    if len(nodes) != 1:
        return None
    if isinstance(node := nodes[0], ast.FunctionDef):
        return Statement(at.line, at.indent, text, ast.Pass(), decorators=node.decorator_list)
    if not isinstance(node, ast.Match | ast.Try | ast.TryStar):
        return None
    body = node.cases[0].body if isinstance(node, ast.Match) else node.handlers[0].body
    inline = [inner for inner in body if not isinstance(inner, ast.Pass)]
    return replace(_statements(at, nodes, text)[0], body=_statements(at, inline, text))


def _without_prose(text: str) -> Iterator[str]:
    yield text
    if (start := _GLUED_START.search(text, 1, 1000)) and not _KEYWORD.match(text):
        yield (text := text[start.start() :])
    if _GLUED_END.search(text):
        depth = 0
        for token in _TOKEN.finditer(text):
            depth += (token[0] in "([{") - (token[0] in ")]}")
            if depth == 0 and token[0] in ")]" and _PROSE.match(text, token.end()):
                yield text[: token.end()]
                break


def _parse(text: str, statement: Statement) -> list[ast.stmt]:
    if len(text) > _MAX_LENGTH:
        statement.problem = f"it is longer than the limit of {_MAX_LENGTH:,} characters"
        return []
    endings: Sequence[str] = ("", "\n pass") if _KEYWORD.match(text) else ("",)
    if text.startswith("try") and "\nexcept" not in text:
        endings = ("\nfinally: pass", "\n pass\nfinally: pass", "")
    for ending in endings:
        try:
            nodes = ast.parse(text + ending).body
        except (SyntaxError, ValueError):
            continue
        except (RecursionError, MemoryError):
            statement.problem = f"it nests deeper than the limit of {MAX_NESTING}"
            break
        if ending.startswith("\n pass") and isinstance(nodes[-1], _SUITES):
            nodes[-1].body = []
        return nodes
    return []


def _does_something(node: ast.stmt) -> bool:
    """A lone word, `[name]`, `Error: text`, a diff's `- call()` or a bullet's `* x = y` is valid Python too."""
    if isinstance(node, ast.Expr):
        if isinstance(node.value, ast.UnaryOp) and not isinstance(node.value.op, ast.Not):
            return False
        return isinstance(node.value, ast.Constant) or _has_effects(node.value)
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], ast.Starred)
    return not isinstance(node, ast.AnnAssign) or node.value is not None


def _has_effects(node: ast.expr) -> bool:
    return any(isinstance(inner, _EFFECTS) for inner in ast.walk(node))


def _asides(node: ast.stmt) -> list[ast.expr]:
    match node:
        case ast.AnnAssign(annotation=part) | ast.Expr(value=part):
            parts: list[ast.expr | None] = [part]
        case ast.FunctionDef():
            parts = [node.returns, *(getattr(arg, "annotation", None) for arg in ast.iter_child_nodes(node.args))]
        case _:
            return []
    return [part for part in parts if part and _has_effects(part)]


def _statements(at: Statement, nodes: Sequence[ast.stmt], text: str) -> list[Statement]:
    may_yield = "yield" in text
    # Several on one line share its start, or each search of one's text would go over all the others.
    text = text if len(nodes) == 1 else text[:_SHARED_TEXT]
    about_fusion = bool(_FUSION.search(text))
    statements = [Statement(at.line, at.indent, text, node, about_fusion=about_fusion) for node in nodes]
    for statement, node in zip(statements, nodes, strict=True):
        statement.yields = may_yield and any(isinstance(inner, ast.Yield | ast.YieldFrom) for inner in ast.walk(node))
        statement.asides = () if isinstance(node, ast.Expr) else _asides(node)
        if isinstance(node, _SUITES):
            statement.body = _statements(at, node.body, text)
    return statements


class _Tree:
    def __init__(self) -> None:
        self._top: list[Statement] = []
        self._open: list[tuple[Statement, list[Statement]]] = []  # each block's header, and where its lines go
        self._branch: dict[int, Statement] = {}  # by the id of an `if`, its last `elif`

    def build(self, statements: Sequence[Statement]) -> list[Statement]:
        interrupted: int | None = None  # the least indentation of the prose since the last statement
        for statement, following in zip_longest(statements, statements[1:]):
            if isinstance(statement.node, ast.Match) and statement.text.startswith("match"):
                statement.node = statement.node if following and following.text.startswith("case") else None
            if statement.node is None and not self._is_damaged_code(statement):
                interrupted = min(statement.indent, statement.indent if interrupted is None else interrupted)
                if not self._open or statement.indent <= self._open[0][0].indent:
                    self._top.append(statement)
                    continue
                if not (statement.cut or statement.asides):
                    continue
            self._restore_indent(statement)
            indent = statement.indent
            if interrupted is not None and not self._resumes(statement):
                indent = min(indent, interrupted)
            while self._open and self._open[-1][0].indent >= indent:
                self._open.pop()
            interrupted = None
            self._add(statement)
        return self._top

    def _is_damaged_code(self, statement: Statement) -> bool:
        """Whether a line that does not parse stands where a statement of the open block would."""
        if re.match(r"[\w, ]+= *\w+\.(?:[oO]ps\.|define_)|fd\.add_", statement.text):
            return True
        if _MARKED_CALL.match(statement.text) and self._resumes(statement):
            return True
        body = self._open[-1][1] if self._open else []
        return bool(body) and body[-1].indent == statement.indent

    def _resumes(self, statement: Statement) -> bool:
        """Whether `statement` carries on a definition that prose interrupted, as when it is split across posts."""
        if not self._open or not RECORDING.search(statement.text) or isinstance(statement.node, _BLOCKS):
            return False
        body = self._open[-1][1]
        return not body or ".add_output(" not in body[-1].text or ".add_output(" in statement.text

    def _restore_indent(self, statement: Statement) -> None:
        """Copying from a web page can lose indentation: a definition's calls then follow its header flush."""
        if not self._open or isinstance(statement.node, _BLOCKS):
            return
        header, body = self._open[-1]
        if statement.indent > header.indent or not re.search(r"\bfd\b|FusionDefinition", header.text):
            return
        records = RECORDING.search(statement.text) and self._resumes(statement)
        if records or (not body and isinstance(header.node, ast.With)):
            statement.indent = body[-1].indent if body else header.indent + 1

    def _add(self, statement: Statement) -> None:
        siblings = self._open[-1][1] if self._open else self._top
        if len(self._open) >= MAX_NESTING // 2 and isinstance(statement.node, _BLOCKS):
            statement.node, statement.problem = None, f"its blocks nest deeper than the limit of {MAX_NESTING // 2}"
        statement.about_fusion = statement.about_fusion or bool(_FUSION.search(statement.text))
        body, before = statement.body, siblings[-1] if siblings else None
        if statement.node is not None and (clause := _CLAUSE.match(statement.text)):
            body = self._clause(clause[1], statement, siblings)
        else:
            if before is not None and isinstance(before.node, ast.Pass) and before.decorators:
                statement.decorators = [*siblings.pop().decorators[-MAX_NESTING:], *statement.decorators]
            siblings.append(statement)
        for header, _ in self._open if statement.about_fusion else ():
            header.about_fusion = True
        for header, _ in self._open[::-1] if statement.yields and not isinstance(statement.node, _FUNCTIONS) else ():
            header.yields = True
            if isinstance(header.node, _FUNCTIONS):
                break
        if isinstance(statement.node, _BLOCKS) and not statement.body:
            self._open.append((statement, body))

    def _clause(self, word: str, statement: Statement, siblings: list[Statement]) -> list[Statement]:
        """Where the body of an `elif`, `else`, `except` or `finally` goes."""
        owner = siblings[-1] if siblings else statement
        if owner is statement or not isinstance(owner.node, (ast.If, ast.Try, *_LOOPS)):
            statement.problem = f"no statement stands before this `{word}`"
            siblings.append(statement)
            return statement.body
        branch = self._branch.get(id(owner), owner)
        if word == "elif":
            self._branch[id(owner)] = statement
        place = {"except": owner.handlers, "finally": owner.final}.get(word, branch.orelse)
        place += [statement] if word in ("elif", "except") else statement.body  # of a clause on one line
        return statement.body if word in ("elif", "except") else place

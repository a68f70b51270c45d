"""Parsing of formulas by formulaic, with corrections for the names and operators that it silently mishandles."""

import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

# A string literal, a name in backticks, or a name that may contain dots.
NAME_PATTERN = re.compile(r""""[^"]*"|'[^']*'|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<bare>[^\W\d]\w*(?:\.+\w*)*)""")
ALIAS_PATTERN = re.compile(r"_name\d+_")


def substitute_aliases(text: str, columns: Collection[str] = ()) -> tuple[str, dict[str, str]]:
    """Return `text` with an alias for each name that Python would misread, and the names by alias.

    Python takes a dot for an attribute, and normalizes Unicode: the micro sign becomes the Greek letter mu.
    """
    aliases: dict[str, str] = {}

    def replace_match(match: re.Match[str]) -> str:
        if match["quoted"]:
            return get_identifier(_find_column(match["quoted"], columns))
        # The longest prefix that names a column; the remaining parts are its attributes.
        parts = match["bare"].split(".") if match["bare"] else []
        for count in range(len(parts), 0, -1):
            name = _find_column(".".join(parts[:count]), columns)
            if name in columns and not keyword.iskeyword(name):
                return ".".join([get_identifier(name), *parts[count:]])
        return match[0]

    def get_identifier(name: str) -> str:
        if name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name):
            return name
        return aliases.setdefault(name, f"_name{len(aliases)}_")

    return NAME_PATTERN.sub(replace_match, text), {alias: name for name, alias in aliases.items()}


def _find_column(name: str, columns: Collection[str]) -> str:
    """Return the one of `columns` that equals `name` up to Unicode normalization, or else `name`."""
    if name.isascii() or name in columns:
        return name
    normalized_name = unicodedata.normalize("NFKC", name)
    matches = [column for column in columns if unicodedata.normalize("NFKC", column) == normalized_name]
    return matches[0] if len(matches) == 1 else name


def _restore_names(text: str, names: dict[str, str]) -> str:
    return ALIAS_PATTERN.sub(lambda match: f"`{names[match[0]]}`" if match[0] in names else match[0], text)


def _restore_factor(factor: Any, names: dict[str, str]) -> Any:
    is_lookup = factor.eval_method.value == "lookup"
    expr = names.get(factor.expr, factor.expr) if is_lookup else _restore_names(factor.expr, names)
    return Factor(expr, eval_method=factor.eval_method)


def parse_sides(text: str, columns: Collection[str]) -> list[Any]:
    """Return the SimpleFormula on each side of the tilde of `text`, or only one if it has no left side.

    The list is empty if `text` has any other structure.
    """
    if "1" in columns and re.search(r"[~+]\s*(\.(?!\w)|`1`)", text):
        raise ValueError("A formula would take the column named '1' for the intercept. Rename it.")
    code, names = substitute_aliases(text, columns)
    aliases = {name: alias for alias, name in names.items()}
    context = {"__formulaic_variables_available__": [aliases.get(name, name) for name in columns]}
    try:
        if re.search(r"[*^:]", code):
            _check_powers(DefaultFormulaParser(include_intercept=False).get_ast(code, context=context), names)
        parsed = formulaic.Formula(code, _context=context)
    except (FormulaicError, SyntaxError) as error:
        reason = _restore_names(str(error).splitlines()[0], names)
        raise ValueError(f"The formula {text!r} can't be read. {reason}") from error
    sides = [parsed.lhs, parsed.rhs] if hasattr(parsed, "lhs") else [parsed]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        return []
    return [build_formula([_restore_factor(f, names) for f in term.factors] for term in side) for side in sides]


def parse_option(text: str, columns: Collection[str]) -> Any:
    """Return the SimpleFormula for `text`, which is a column name or a Python expression in `columns`."""
    if text in columns or re.fullmatch(r"[\w. ]*", text):
        return build_formula([[Factor(_find_column(text, columns), eval_method="lookup")]])
    return build_formula([[Factor(_restore_names(*substitute_aliases(text, columns)), eval_method="python")]])


def build_formula(terms: Iterable[Iterable[Any]]) -> Any:
    """Return the SimpleFormula whose terms have the given factors, in the given order."""
    return formulaic.SimpleFormula([Term(factors) for factors in terms], _ordering="none")


def _walk_nodes(node: Any) -> Iterator[Any]:
    """Yield the operators and tokens of formulaic's syntax tree, without recursion, since a long sum is a deep tree."""
    stack = [] if node is None else [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(node.args if isinstance(node, ASTNode) else ())


def _format_node(node: Any) -> str:
    if not isinstance(node, ASTNode):
        return node.token
    symbol = "*" if node.operator.symbol == ":" else node.operator.symbol
    operands = [_format_node(argument) for argument in node.args]
    return f"({f' {symbol} '.join(operands) if len(operands) > 1 else symbol + ''.join(operands)})"


def _is_sum_of_factors(node: Any) -> bool:
    """Return whether `node` has several terms, so that a power of it means their interactions."""
    nodes = list(_walk_nodes(node))
    symbols = {item.operator.symbol for item in nodes if isinstance(item, ASTNode)}
    factors = {item.token for item in nodes if not isinstance(item, ASTNode) and item.kind.value != "value"}
    return "." in symbols or ("+" in symbols and len(factors) > 1)


def _check_powers(root: Any, names: dict[str, str]) -> None:
    """Raise ValueError for a power of one term, or its product with itself, which a formula reduces to the term."""
    for node in _walk_nodes(root):
        if not isinstance(node, ASTNode) or len(node.args) != 2:
            continue
        symbol = node.operator.symbol
        left, right = node.args
        if symbol in ("**", "^") and not _is_sum_of_factors(left):
            exponent = _format_node(right)
        elif symbol in ("*", ":") and not isinstance(left, ASTNode) and left.token == getattr(right, "token", None):
            exponent = "2"
        else:
            continue
        base = _restore_names(_format_node(left), names)
        operand = _restore_names(_format_node(right), names)
        raise ValueError(
            f"In a formula, {symbol} denotes interactions, so {base}{symbol}{operand} is not a power and adds no "
            f"term. For the power, write I({base}**{exponent})."
        )

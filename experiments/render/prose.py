"""Markdown -> HTML, plain text or a table. HTML in it stays text."""

import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from markupsafe import Markup, escape

from experiments.render.documents import markdown_text
from experiments.render.formula_text import as_text
from experiments.render.formulas import Formula
from experiments.render.tables import Table

# A term -> its address and its meaning, or None once it is linked. It stays, so that no shorter term matches inside it.
Terms = dict[str, tuple[str, str] | None]
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
FORMULA = re.compile(r"\$`([^`\n]+)`\$")  # within a sentence, as GitHub spells it
_TERM_LINK = Markup('<a class="term" href="{}" title="{}">{}</a>')


def tree(text: str) -> SyntaxTreeNode:
    return SyntaxTreeNode(PARSER.parse(text))


def html(text: str, terms: Terms | None = None) -> Markup:
    return Markup(PARSER.render(text, {"terms": terms}))


def inline_html(text: str, terms: Terms | None = None) -> Markup:
    return Markup(PARSER.renderInline(text, {"terms": terms}))


def _text(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]) -> str:
    return str(with_terms(tokens[index].content, None if env.get("is_in_link") else env.get("terms")))


def _link_edge(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]) -> str:
    env["is_in_link"] = tokens[index].type == "link_open"
    return renderer.renderToken(tokens, index, options, env)


def _read_formula(state: StateInline, silent: bool) -> bool:
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        state.push("formula", "", 0).content = found[1]
    state.pos = found.end()
    return True


def _formula(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]) -> str:
    return str(Formula(tokens[index].content).in_line())


PARSER.inline.ruler.before("backticks", "formula", _read_formula)
PARSER.add_render_rule("formula", _formula)
PARSER.add_render_rule("text", _text)
PARSER.add_render_rule("link_open", _link_edge)
PARSER.add_render_rule("link_close", _link_edge)


def with_terms(text: str, terms: Terms | None) -> Markup:
    """Plain text as HTML, in which the first use of each term links to its meaning."""
    if not terms:
        return escape(text)
    edge = "[A-Za-z0-9_]"  # a Chinese term needs no space around it, and a Latin one must be a whole word
    words = [
        rf"(?<!{edge}){re.escape(term)}(?!{edge})" if term.isascii() else re.escape(term)
        for term in sorted(terms, key=len, reverse=True)
    ]
    pieces = []
    for piece in re.split(f"({'|'.join(words)})", text):
        if link := terms.get(piece):
            pieces.append(_TERM_LINK.format(*link, piece))
            terms[piece] = None
        else:
            pieces.append(escape(piece))
    return Markup().join(pieces)


def paragraphs(text: str) -> list[str]:
    """As plain text. A list gives one for each item, and a table one for each cell."""
    return [_plain(node) for node in tree(text).walk() if node.type in ("inline", "fence", "code_block")]


def one_line(text: str) -> str:
    """A title or a phrase as plain text. It starts no list, whatever its first characters."""
    return _plain(SyntaxTreeNode(PARSER.parseInline(text)))


def _plain(node: SyntaxTreeNode) -> str:
    if node.type in ("softbreak", "hardbreak"):
        return " "
    if node.type == "formula":
        return as_text(node.content)
    return "".join(map(_plain, node.children)) if node.children else node.content


def formulas_as_text(text: str) -> str:
    """For a text that is shown as it stands."""
    return FORMULA.sub(lambda found: as_text(found[1]), text)


def table(text: str) -> Table:
    head, *rows = ([_plain(cell) for cell in node.children] for node in tree(text).walk() if node.type == "tr")
    return Table(head, rows)


def markdown_table(content: Table) -> str:
    """With labels on the left and values on the right."""
    head, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in (content.head, *content.rows))
    return "\n".join([head, "|---|" + "--:|" * (len(content.head) - 1), *rows])


def without_html(text: str) -> str:
    """For a Markdown file, whose readers would run a tag. Code, escapes and <https://links> stay as they are."""
    return re.sub(r"(`[^`\n]*`|\\.|<https?://[^\s<>]*>)|<", lambda found: found[1] or r"\<", text)


def fenced(code: str, language: str) -> str:
    """With a fence that nothing in the code can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"

"""Render tables as Markdown or LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "λ": r"$\lambda$", "×": r"$\times$", "–": "--"},
}
FORMULA = re.compile(r"(\$[^$]+\$)")


@dataclass(frozen=True)
class Table:
    """A table of strings, with notes below it. Cells are escaped, so they never become markup."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)
    maths: bool = False
    """In LaTeX, leave what stands between dollar signs as it is."""

    def as_markdown(self) -> str:
        rows = [self.headings, ["---"] * len(self.headings), *self.rows]
        lines = ["| " + " | ".join(map(markdown_text, row)) + " |" for row in rows]
        parts = [f"## {markdown_text(self.title)}", "\n".join(lines)]
        return "\n\n".join([*parts, *map(markdown_text, self.notes)]) + "\n"

    def as_latex(self) -> str:
        text = partial(latex_text, maths=self.maths)
        head, *body = (" & ".join(map(text, row)) + r" \\" for row in (self.headings, *self.rows))
        caption = " ".join(map(text, [f"{self.title}.", *self.notes]))
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(self.headings) - 1)}}}", r"\hline", head]
        return "\n".join(
            [*lines, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
        )


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", one_line(text))


def latex_text(text: str, maths: bool = False) -> str:
    parts = FORMULA.split(one_line(text)) if maths else [one_line(text)]
    escapes = str.maketrans(LATEX)
    return "".join(part if at % 2 else part.translate(escapes) for at, part in enumerate(parts))


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())

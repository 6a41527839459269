"""HTML and SVG in which every string is escaped, unless it is markup already."""

from html import escape


class Markup(str):
    @staticmethod
    def of(*parts: str) -> "Markup":
        return Markup("".join(part if isinstance(part, Markup) else escape(part) for part in parts))


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """An attribute's underscores become hyphens, but for a last one, as in `class_`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 2)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{Markup.of(*children)}</{name}>")


def link(kernel: int, *children: str, **attributes: str | float) -> Markup:
    """Following it selects a kernel."""
    return tag("a", *children, href=f"#{kernel}", **attributes)

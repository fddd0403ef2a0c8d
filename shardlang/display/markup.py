"""The HTML that all pictures share.

Styles are inline, since notebooks strip style sheets from outputs that they do not trust. Text takes the
page's colour and surfaces are translucent, so that one picture serves light and dark themes.
"""

from __future__ import annotations

import colorsys
import html
from collections.abc import Iterable

from shardlang.language.mesh_shape import MeshShape
from shardlang.language.types import Type

MONO = "font-family:ui-monospace,'JetBrains Mono',Menlo,Consolas,monospace;"
FAINT = "opacity:.68;"
RULE = "1px solid rgba(128,128,128,.25)"
INK = "#1b2230"
"""The colour of text on a rank's tile. Tiles are light in both themes."""

BLUE, GREEN, ORANGE, VIOLET, GREY, RED = "#2f81f7", "#12a37f", "#e8790c", "#a35cf0", "#808894", "#e5484d"
KIND_COLOURS = {"I": GREY, "R": GREEN, "P": ORANGE, "S": BLUE, "V": VIOLET, "A": BLUE}

# Notebooks stripe and right-align every table.
_RESETS = {
    "table": "border:0;margin:0;font-size:inherit;color:inherit;table-layout:auto;",
    "tr": "background:none;border:0;",
    "td": "padding:0;border:0;text-align:left;",
}


class Html(str):
    """Markup. Any other string that goes into a tag is text, and is escaped."""


Content = str | Iterable["Content"]


def joined(content: Content) -> Html:
    if isinstance(content, str):
        return content if isinstance(content, Html) else Html(html.escape(content))
    return Html("".join(map(joined, content)))


def tag(name: str, style: str, *content: Content, **attributes: object) -> Html:
    given = {"style": _RESETS.get(name, "") + style, **attributes}
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in given.items() if value)
    return Html(f"<{name}{written}>{joined(content)}</{name}>")


def legible(colour: str) -> str:
    """A text colour that is darker on a light page and lighter on a dark one."""
    return f"color:color-mix(in srgb,{colour} 72%,currentColor);"


def pill(colour: str, *content: Content) -> Html:
    style = f"{MONO}{legible(colour)}background:{colour}24;border-radius:5px;padding:1px 5px;white-space:nowrap"
    return tag("span", style, content)


def type_pills(type: Type) -> Html:
    return joined([pill(KIND_COLOURS[p.kind], f"{axis}: {p}"), " "] for axis, p in type.entries)


def mesh_name(mesh: MeshShape) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{axis}={size}" for axis, size in zip(mesh.axes, mesh.sizes))


def rank_colour(rank: int) -> str:
    """Hues a golden angle apart, so that neighbours along any axis differ."""
    channels = colorsys.hls_to_rgb((0.59 + rank * 0.381966) % 1, 0.79, 0.68)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def side_by_side(*content: Content, gap: int = 14) -> Html:
    return tag("div", f"display:flex;flex-wrap:wrap;align-items:center;gap:8px {gap}px", content)


def card(*content: Content) -> str:
    """The outer frame of a picture. Its CSS class stops MathJax from typesetting dollar signs in the user's code."""
    font = "font-family:Inter,system-ui,sans-serif;font-size:13px;line-height:1.5;font-variant-ligatures:none;"
    frame = f"display:inline-block;vertical-align:top;max-width:100%;box-sizing:border-box;border:{RULE};"
    style = font + frame + "border-radius:12px;padding:14px 18px;margin:4px;overflow-x:auto;text-align:left"
    return str.__str__(tag("div", style, content, **{"class": "tex2jax_ignore mathjax_ignore"}))

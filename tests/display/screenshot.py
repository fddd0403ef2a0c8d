"""`python -m tests.display.screenshot` draws docs/plan.png with the Chromium on PATH."""

import os
import pathlib
import subprocess
import tempfile

import torch
import torch.nn.functional as F
from PIL import Image, ImageChops

import shardlang as sl

PICTURE = pathlib.Path(__file__).parent.parent.parent / "docs" / "plan.png"
FLAGS = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--disable-quic"]
FLAGS += ["--force-device-scale-factor=1.5", "--window-size=1100,1200"]
STYLE = """
body { color: #1b1f24; display: grid; grid: auto / auto auto; gap: 6px 4px }
section { display: grid; grid: auto 1fr / auto }
section:first-of-type { grid-column: span 2 }
code { font: 600 13px 'JetBrains Mono', monospace; font-variant-ligatures: none; color: #57606a; margin: 2px 8px }
"""


@sl.shard_fn
def mlp(x: "<dp: S(0), tp: S(1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: S(0), tp: S(1)>":
    h = F.gelu(F.linear(x, w1))
    y = F.linear(h, w2)
    return x + y


def page():
    with sl.Mesh.abstract({"dp": 256, "tp": 4}):
        shapes = [(256, 8192, 8192), (28672, 8192), (8192, 28672)]
        whole = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
        x, w1, w2 = sl.shard(whole, ["<dp: S(0), tp: S(1)>", "<tp: S(0)>", "<tp: S(1)>"])
    cells = {"mlp.plan(x, w1, w2)": mlp.plan(x, w1, w2), "x": x, "w2": w2}
    drawn = (
        f"<section><code>&gt;&gt;&gt; {code}</code>{value._repr_html_()}</section>" for code, value in cells.items()
    )
    return f"<meta charset=utf-8><style>{STYLE}</style>{''.join(drawn)}"


def screenshot(html):
    with tempfile.TemporaryDirectory() as name:
        source, target = pathlib.Path(name, "page.html"), pathlib.Path(name, "page.png")
        source.write_text("<!doctype html>" + html, encoding="utf-8")
        # Chromium does not start as root with its sandbox.
        flags = FLAGS + ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={name}", f"--screenshot={target}"]
        subprocess.run(["chromium", *flags, source.as_uri()], check=True, capture_output=True, timeout=120)
        image = Image.open(target).convert("RGB")
    _, top, _, bottom = ImageChops.invert(image).getbbox()
    return image.crop((0, 0, image.width, bottom + top))


if __name__ == "__main__":
    screenshot(page()).quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE).save(
        PICTURE, optimize=True
    )

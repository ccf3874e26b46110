"""The templates, assets and image encoding that the report and the review page share."""

import base64
import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Literal

import jinja2
from PIL.Image import Image

from bnc._utils.files import encode_utf8
from bnc.estimation import wording
from bnc.estimation.wording import format_count, format_percent, format_range
from bnc.web.content import ReportContent, shorten_names
from bnc.web.verdict import build_verdict, format_usability


@dataclass(frozen=True)
class Assets:
    """A page's inline assets.

    Attributes:
        style: The CSS.
        script: The JavaScript.
    """

    style: str
    script: str

    def build_policy(self, *directives: str) -> str:
        """Build a content security policy that allows only these assets.

        Args:
            *directives: Further directives, such as "img-src data:".

        Returns:
            The value of the `Content-Security-Policy` header.
        """
        denied = ["default-src 'none'", "base-uri 'none'", "form-action 'none'"]
        allowed = [f"style-src {_hash_text(self.style)}", f"script-src {_hash_text(self.script)}"]
        return "; ".join([*denied, *allowed, *directives])


@cache
def load_assets(page: Literal["report", "review"]) -> Assets:
    """Read a page's style and scripts.

    Args:
        page: The page, which selects the script of its label store.

    Returns:
        The assets.
    """
    own_scripts = ["grid.js", "review.js"] if page == "review" else ["report.js"]
    names = "style.css", "panel.js", "controller.js", *own_scripts
    style, *scripts = ((files("bnc.web") / "templates" / name).read_text("utf-8") for name in names)
    return Assets(style, "\n".join(scripts))


def render_template(name: str, content: ReportContent, variables: Mapping[str, object]) -> str:
    """Render a page or a fragment.

    Args:
        name: The template's file name.
        content: The content. Every template also gets its `model`, `target`, `estimate`,
            `verdict` and `usability`.
        variables: The template's other variables. "sections.html" needs `sections`, `projection`
            and `get_image_url`.

    Returns:
        HTML that is valid Unicode.
    """
    context = {"model": content.model, "target": content.target, "estimate": content.estimate}
    verdict = build_verdict(content)
    context |= {"content": content, "verdict": verdict, **variables}
    context["usability"] = format_usability(content, verdict)
    html = _create_environment().get_template(name).render(context)
    return encode_utf8(html).decode()


def encode_image(image: Image, max_side: int, file_format: str, quality: int) -> bytes:
    """Downscale an image in place, and encode it without metadata, which may be private.

    Args:
        image: The image.
        max_side: The maximum width and height, in pixels.
        file_format: "JPEG" or "WEBP".
        quality: The encoder's quality, from 0 to 100.

    Returns:
        The encoded file.
    """
    image.info.clear()
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, file_format, quality=quality, method=1)  # `method` is WebP's effort, 0 to 6.
    return buffer.getvalue()


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bnc.web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording,
        format_count=format_count,
        format_range=format_range,
        shorten_names=shorten_names,
    )
    environment.filters.update(
        percent=format_percent,
        thousands="{:,}".format,
        shorten_path=lambda path: path if len(path) <= 60 else f"…{path[-59:]}",
        strip_directory=lambda name: Path(name).name if Path(name).is_absolute() else name,
    )
    return environment


def _hash_text(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

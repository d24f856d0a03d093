"""Makes the site from pages that are written to be read in the repository too.

MkDocs knows only the files in docs/. So README.md, and each file outside docs/ that a page links
to, gets a page under repository/, and MkDocs checks those links like any other.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
README_PAGE = DOCS / "repository/readme.md"

LINK_TARGET = re.compile(r"(?<=\]\()[^\s:#)/][^\s:#)]*(?=[#)])")  # relative, without its anchor
CONFIG_LINK = re.compile(r"^\[conf/\S+\]\(\.\./(conf/\S+\.yaml)\)$", re.MULTILINE)
TABLE_CELL = re.compile(r"<td\b.*</td>")
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add README.md and the linked files to the site."""
    linked = set()
    for source in [README, *DOCS.rglob("*.md")]:
        for target in LINK_TARGET.findall(_with_config_files(source.read_text("utf-8"))):
            linked.add((source.parent / target).resolve())
    for path in sorted(linked | {README}):
        page = _place_in_site(path)
        if page != path:
            text = README.read_text("utf-8") if path == README else _listing(path)
            uri = page.relative_to(DOCS).as_posix()
            inclusion = InclusionLevel.INCLUDED if path == README else InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=text, inclusion=inclusion))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Show the config files, and point each link at its target's place in the site."""
    place = DOCS / page.file.src_uri
    if page.file.inclusion == InclusionLevel.NOT_IN_NAV:  # a listing, which has no links
        return markdown
    folder = ROOT if place == README_PAGE else place.parent

    def redirect(target: re.Match[str]) -> str:
        path = (folder / target[0]).resolve()
        if not path.exists():  # MkDocs reports it, unless it is code such as layers[0](x)
            return target[0]
        return os.path.relpath(_place_in_site(path), place.parent)

    return LINK_TARGET.sub(redirect, _with_config_files(markdown))


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Drop the backslash that GitHub needs before a `|` in a table's code."""
    return TABLE_CELL.sub(lambda cell: cell[0].replace("\\|", "|"), html)


def _place_in_site(path: Path) -> Path:
    """Where MkDocs has the file or folder `path`."""
    if path == README:
        return README_PAGE
    if path.is_relative_to(DOCS) or not path.is_relative_to(ROOT) or not path.exists():
        return path
    name = path.relative_to(ROOT).as_posix().replace(".", "_")  # MkDocs hides names with a dot
    return DOCS / f"repository/{name}.md"


def _listing(path: Path) -> str:
    """A page with the text of a file, or the names in a folder."""
    if path.is_dir():
        names = [entry.name for entry in path.iterdir() if entry.name != "__pycache__"]
        text = "\n".join(sorted(names))
    else:
        text = path.read_text("utf-8")
    return f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}\n````\n"


def _with_config_files(markdown: str) -> str:
    """Replace each link to a file of conf/ that stands alone on its line by that file's text."""

    def include(link: re.Match[str]) -> str:
        path = ROOT / link[1]
        if not path.exists():
            return link[0]
        text = path.read_text("utf-8").removeprefix("# @package _global_\n")
        return f'```yaml title="{link[1]}"\n{text}```'

    return CONFIG_LINK.sub(include, markdown)


class FenceExamples(griffe.Extension):
    """Shows a docstring's `>>>` lines as code, where Markdown would take them for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

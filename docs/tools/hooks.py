"""For MkDocs: a link out of docs/ works in the repository, so the site gets a page for the file that it names."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent.parent
OUTWARD = re.compile(r"\]\(\.\./([^)#]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = {path for page in files.documentation_pages() for path in OUTWARD.findall(page.content_string)}
    for path in sorted(linked):
        source = ROOT / path
        if source.is_file():  # Otherwise the link is left broken, and the strict build reports it.
            language = "python" if source.suffix == ".py" else "text"
            heading = f"---\nsearch:\n  exclude: true\nhide: [toc]\n---\n# `{path}`"
            page = f"{heading}\n\n````{language}\n{source.read_text()}````\n"
            files.append(File.generated(config, f"source/{path}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return OUTWARD.sub(r"](source/\1.md)", markdown)

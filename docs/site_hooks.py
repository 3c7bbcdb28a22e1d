"""The hooks that mkdocs.yml names."""

import re
from pathlib import Path
from textwrap import dedent

import griffe
from mkdocs.structure.files import File, Files

from caldgemm.cli.bench.usage import markdown_tables

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "CHANGELOG.md", "docs/*.md"
LINKED = "LICENSE", "docs/*.png", "examples/*.py", "thirdparty_plugins/*.h"
PARAMETER = re.compile(r"^(\S.*?)(?: : (.*))?\n((?: +.*\n?)+)", re.M)


def on_files(files, config):
    """Give the site the repository's layout, so that a link works in both."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in PAGES + LINKED for path in ROOT.glob(pattern)]
    ours = [File(str(path), ROOT, config.site_dir, config.use_directory_urls) for path in paths]
    return Files(theme + ours)


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "docs/dgemm_bench.md":
        # Unlike GitHub, MkDocs shows the backslash of a bar that is escaped inside code.
        return markdown + "\n" + markdown_tables().replace("\\|", "|")
    return markdown


class ParametersAsWritten(griffe.Extension):
    """Griffe would give `a, b` the type and default of `a`, and take a first choice as default."""

    def on_object(self, *, obj, **_):
        for section in obj.docstring.parsed if obj.docstring else ():
            if isinstance(section, griffe.DocstringSectionParameters):
                text = obj.docstring.value.split("Parameters\n----------\n")[1].split("\n\n")[0]
                section.value = [
                    griffe.DocstringParameter(names, annotation=kind, description=dedent(meaning))
                    for names, kind, meaning in PARAMETER.findall(text)
                ]

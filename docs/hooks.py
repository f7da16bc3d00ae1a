"""For MkDocs: serves the examples and benchmarks, so that links to them work in the site too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FOLDERS = ("examples", "benchmarks")


def on_files(files, config):
    for folder in FOLDERS:
        for path in sorted((ROOT / folder).glob("*.*")):
            files.append(File.generated(config, f"{folder}/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **context):
    return re.sub(rf"\]\(\.\./({'|'.join(FOLDERS)})/", r"](\1/", markdown)

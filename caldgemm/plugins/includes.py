"""Making an OpenCL source's text depend on its headers.

NVIDIA's driver caches a program under its text and options alone, so it would not notice that an
included header has changed.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

# The name is missing where a macro gives it.
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:["<](?P<name>[^">\n]+)[">])?', re.MULTILINE)


def self_contained(text: str, folder: Path, search_path: Sequence[Path]) -> str:
    """Return `text` with its headers named by full paths, and a digest of them at its end."""
    headers: dict[Path, bytes] = {}
    untraceable = False

    def resolve(include: re.Match[str], beside: Path) -> str:
        nonlocal untraceable
        if include["name"] is None:
            untraceable = True
            return include[0]
        candidates = (place / include["name"] for place in (beside, *search_path))
        header = next((file.resolve() for file in candidates if file.is_file()), None)
        if header is None:
            return include[0]  # one of the compiler's own, or an error that it will report
        if header not in headers:
            headers[header] = header.read_bytes()
            for nested in _INCLUDE.finditer(headers[header].decode(errors="replace")):
                resolve(nested, header.parent)
        # A header's name has no escapes, so a quote in the path needs the other delimiters.
        return f"#include <{header}>" if '"' in str(header) else f'#include "{header}"'

    text = _INCLUDE.sub(lambda include: resolve(include, folder), text)
    digest = hashlib.sha256(b"\0".join(headers.values())).hexdigest()
    return f"{text}\n#define CALDGEMM_HEADERS_{secrets.token_hex() if untraceable else digest}\n"

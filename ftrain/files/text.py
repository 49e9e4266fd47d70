"""Reading users' small files, as text or as JSON."""

import json
from pathlib import Path
from typing import Any

from ftrain.core.errors import UserError


def not_utf8(path: object, error: UnicodeDecodeError) -> UserError:
    """Returns the error for a file that is not valid UTF-8."""
    return UserError(f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x}). Save it as UTF-8.")


def read_text(path: Path, limit: int = 64 << 20) -> str:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than {limit >> 20} MiB, the limit for such a file. Is it the right one?")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content

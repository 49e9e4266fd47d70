"""Where ftrain keeps what it can make again."""

import os
from pathlib import Path


def cache_root() -> Path:
    """Returns the folder that FTRAIN_CACHE names, or else the user's cache folder for ftrain. It may not exist."""
    if os.environ.get("FTRAIN_CACHE"):
        return Path(os.environ["FTRAIN_CACHE"])
    from platformdirs import user_cache_path

    return user_cache_path("ftrain")

"""Import and hash the code that a user names as FILE.py:CALLABLE or PACKAGE.MODULE:CALLABLE."""

from unshaken.user_code.importing import (
    fingerprint,
    forget_modules,
    import_object,
    names_code,
    portable,
)
from unshaken.user_code.sources import Sources

__all__ = ["Sources", "fingerprint", "forget_modules", "import_object", "names_code", "portable"]

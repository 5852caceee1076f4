"""Lists the versions of the software with which a worker has built its recipe."""

import contextlib
import platform
import sys
from importlib import metadata


def loaded_versions() -> dict[str, str]:
    """Covers Python, orchestrator, and each imported package that has a `__version__`."""
    versions = {"python": platform.python_version()}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["orchestrator"] = metadata.version("orchestrator-train")
    for name, module in sorted(sys.modules.copy().items()):
        if "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names:
            # Asking a module for an attribute that it lacks could make it import more, or warn.
            version = getattr(module, "__dict__", {}).get("__version__")
            if isinstance(version, str):
                versions[name] = str(version)
    return versions

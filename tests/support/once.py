"""Builds a slow thing once for all of pytest's workers."""

import shutil

from filelock import FileLock

root = None  # conftest.py names a temporary folder that the workers share.


def built(name, build):
    """Returns the folder `name`, which the first worker to ask has filled by calling build()."""
    folder, done = root / name, root / f"{name}.done"
    with FileLock(root / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder

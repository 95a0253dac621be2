import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.files.exporters import CASES, export_all


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """foreign(case) is the folder that a real exporter wrote, inside its checkpoint's folder."""
    folders = {environment: tmp_path_factory.mktemp("exporter") for environment in CASES}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export_all, folders, folders.values()))
    return {case: folders[name] / case for name in CASES for case in CASES[name]}.__getitem__


@pytest.fixture
def foreign_copy(foreign, tmp_path):
    """foreign_copy(case) is its model.onnx, in a copy with nothing in the folder above."""
    return lambda case: shutil.copytree(foreign(case), tmp_path / "copy" / "onnx") / "model.onnx"

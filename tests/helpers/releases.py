"""The folders of tests/released: for each release, a program and the files that it stored."""

import dataclasses
import json
import pathlib
import runpy
import types

import pytest


@dataclasses.dataclass
class Release:
    format: int
    folder: pathlib.Path
    program: types.SimpleNamespace
    expected: dict


def _load(format, folder):
    program = types.SimpleNamespace(**runpy.run_path(str(folder / "program.py")))
    return Release(format, folder, program, json.loads((folder / "expected.json").read_text()))


_FOLDERS = sorted((pathlib.Path(__file__).parents[1] / "released").iterdir())
_ALL = [_load(*x) for x in enumerate(_FOLDERS, start=1)]


def releases(is_wanted):
    return pytest.mark.parametrize(
        "release", [*filter(is_wanted, _ALL)], ids=lambda x: x.folder.name
    )


def since(format):
    return releases(lambda release: release.format >= format)


each_release = since(1)

"""The selection of `scripts/test-quick` stays true as tests come and go."""

import re

from tests.support.specs import ROOT

LINES = (ROOT / "tests/quick.txt").read_text().splitlines()
ENTRIES = [line for line in LINES if line and not line.startswith("#")]
LISTED = [ROOT / entry.partition("::")[0] for entry in ENTRIES if not entry.startswith("!")]


def exists(entry):
    name, _, test = entry.removeprefix("!").partition("::")
    path = ROOT / name
    if path.is_dir():
        return not test and any(path.rglob("test_*.py"))
    return path.is_file() and (not test or test in re.findall(r"def (\w+)\(", path.read_text()))


def test_every_entry_names_a_folder_a_file_or_a_test():
    """pytest says nothing when what it should leave out does not exist."""
    assert [entry for entry in ENTRIES if not exists(entry)] == []


def test_every_folder_of_tests_has_a_test_in_the_selection():
    files = [file for file in (ROOT / "tests").rglob("test_*.py") if file.parent.name != "gpu"]
    chosen = [
        file
        for file in files
        if any(map(file.is_relative_to, LISTED)) and f"!{file.relative_to(ROOT)}" not in ENTRIES
    ]
    assert {file.parent for file in files} - {file.parent for file in chosen} == set()

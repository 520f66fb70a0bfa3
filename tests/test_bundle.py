import io
import os
import zipfile

import pytest

from gradcost.errors import BundleError, BundleTooLargeError
from gradcost.schema import bundle


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def test_the_same_files_give_the_same_bytes_and_come_back(tmp_path):
    files = {"a.py": b"1", "größe/b.bin": bytes(range(256))}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    packed = bundle.pack(tmp_path, files)
    os.utime(tmp_path / "a.py", (0, 0))
    assert bundle.pack(tmp_path, reversed(files)) == packed
    names = bundle.unpack(packed, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in names} == files


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "{folder}/escaped", "./a", "a//b"]
)
def test_no_member_is_written_outside_the_folder(tmp_path, name):
    with pytest.raises(BundleError, match="no path inside it"):
        bundle.unpack(zipped([("first", ""), (name.format(folder=tmp_path), "")]), tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_a_link_becomes_a_plain_file_that_nothing_can_be_written_through(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with pytest.raises(BundleError, match="cannot be unpacked"):
        bundle.unpack(zipped([(link, str(tmp_path)), ("link/escaped", "")]), tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_sizes_are_limited_packed_and_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 1000)
    monkeypatch.setattr(bundle, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(BundleTooLargeError, match=r"1 files with 20\.0 kB"):
        bundle.names_in(zipped([("zeros", bytes(20_000))]))
    (tmp_path / "weights.bin").write_bytes(os.urandom(2000))
    with pytest.raises(BundleTooLargeError, match=r"largest files are weights.bin .*`exclude`"):
        bundle.pack(tmp_path, ["weights.bin"])


@pytest.mark.parametrize(
    "content",
    [b"", b"text", zipped([("a", "1")])[:-9], zipped([("a", "1")], zipfile.ZIP_BZIP2)],
    # A zip holds the time of day, and every test process must collect the same names.
    ids=["empty", "text", "cut short", "bzip2"],
)
def test_what_is_no_plain_zip_is_refused(content):
    with pytest.raises(BundleError):
        bundle.names_in(content)

import pytest

from gradcost.units import format_bytes, format_seconds, parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("2GiB", 2 * 2**30),
        ("2 gb", 2 * 10**9),
        ("500M", 500 * 10**6),
        ("500m", 500 * 10**6),
        ("1.5 KIB", 1536),
        ("4Gi", 4 * 2**30),
        ("8.2GB", 8_200_000_000),
        (" 1_024 ", 1024),
        ("12 bytes", 12),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (512, 512),
    ],
)
def test_a_size_is_read_as_typed(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", ["", "GB", "-1", "1.5", "1,5GB", "2 GiGs", "2iB", "50%", True])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="is not a"):
        parse_size(size)


def test_figures_are_printed_in_a_unit_that_suits_them():
    counts = (4, 1500, 999_999, 1_636_300_000, -2500)
    assert [format_bytes(n) for n in counts] == ["4 B", "1.5 kB", "1.0 MB", "1.64 GB", "-2.5 kB"]
    assert [format_seconds(s) for s in (0.0000123, 0.25, 3)] == ["0.012 ms", "250.0 ms", "3.00 s"]

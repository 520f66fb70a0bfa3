"""The engine's output on its way to the terminal."""

from gradcost.cli.progress import ProgressLine


def test_a_fit_shows_each_line_of_its_trials_once(capfd):
    with ProgressLine() as line:
        for chunk in (b"slow kernel\nold con", b"fig\n", b"slow kernel\nslow kernel\nno end"):
            line.pass_on_once(chunk)
    assert capfd.readouterr().err == "slow kernel\nold config\nno end\n"

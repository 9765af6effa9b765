from labkit.lab import dials
from labkit.lab.stats import Interval


def test_every_curve_is_drawn_and_every_x_has_a_tick(tmp_path):
    curves = {f"curve {n}": {1: Interval(n, n - 1, n + 1, 5), 2 + n: Interval(0, -1, 1, 5)} for n in range(8)}
    dials.write_dial(tmp_path / "dial.json", "A paper", "A finding", "x", curves, log_x=True)
    ax = dials.draw_dials([tmp_path / "dial.json"]).axes[0]
    drawn = {line.get_label(): line.get_ydata()[0] for line in ax.lines if line.get_label() in curves}
    assert drawn == {f"curve {n}": n for n in range(8)}
    assert list(ax.get_xticks()) == list(range(1, 10))

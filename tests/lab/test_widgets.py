import ipywidgets
import polars as pl
from matplotlib import pyplot as plt

from labkit.lab import widgets


def test_the_browser_follows_its_controls_and_shows_markup_as_text():
    records = pl.DataFrame({"status": ["right", "right", "wrong"], "reply": ["one", "two", "<img src=x>"]})
    status, slider, shown = widgets.transcripts(records).children
    slider.value = 1
    assert "two" in shown.children[0].value
    status.value = "wrong"
    assert "&lt;img src=x&gt;" in shown.children[0].value


def test_a_figure_is_redrawn_and_closed():
    slider, shown = widgets.explore(
        lambda x: plt.subplots(figsize=(x, 1))[0], x=ipywidgets.IntSlider(1)
    ).children
    before = shown.children[0].value
    slider.value = 2
    assert shown.children[0].value != before
    assert plt.get_fignums() == []

"""Access to the Matplotlib figures that a command plots."""

from fastssl.reports import plots


def capture_figures(monkeypatch, function_name):
    """Return a list that receives each figure returned by the function `function_name` of `plots`."""
    figures, plot_figure = [], getattr(plots, function_name)

    def plot_and_capture(*arguments):
        figures.append(plot_figure(*arguments))
        return figures[-1]

    monkeypatch.setattr(plots, function_name, plot_and_capture)
    return figures

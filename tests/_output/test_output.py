"""Tests of plots and HTML tables for every result type."""

import functools
import io
import warnings
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import rdpd

SPECIAL_NAMES = ["km/h", "<b>x</b>", "$a_b$", "$a__$", "C(g)[T.b]", "chain", "parameter", "größe", "end "]
RNG = np.random.default_rng(1)
X = RNG.uniform(0, 3, 300)
NOISE = RNG.normal(size=300)
Y = 1000 * (1 + 2 * X + NOISE)
COUNTS = RNG.poisson(np.exp(X))
LABELS = np.array(list("abc"))[RNG.integers(0, 3, 300)]
SERIES = pd.Series(np.convolve(NOISE, 0.6 ** np.arange(20))[:300], pd.period_range("2001-01", periods=300, freq="M"))
MODELS = {
    "iid": lambda: rdpd.IID(Y),
    "vectors": lambda: rdpd.IID(np.column_stack([X, Y]), "multivariate_normal"),
    "regression": lambda: rdpd.Regression(X, Y),
    "names": lambda: rdpd.Regression(
        pd.DataFrame(np.random.default_rng(0).normal(size=(300, 9)), None, SPECIAL_NAMES), Y
    ),
    "gamma": lambda: rdpd.Regression(X, 50 * np.exp(X + NOISE / 3), "gamma"),
    "poisson": lambda: rdpd.Regression(X, COUNTS, "poisson", offset=X / 10),
    "binomial": lambda: rdpd.Regression(X, COUNTS, "binomial", trials=COUNTS + 1 + (5 * X).astype(int)),
    "logistic": lambda: rdpd.Regression(X, X + NOISE > 1.5, "bernoulli"),
    "classes": lambda: rdpd.Regression(X, LABELS, "multinomial"),
    "formula": lambda: rdpd.Regression.from_formula("y ~ x", pd.DataFrame({"x": X, "y": Y})),
    "nonlinear": lambda: rdpd.Nonlinear(X, Y, lambda x, a, b: a + b * x, {"a": 900, "b": 1900}),
    "smooth": lambda: rdpd.SmoothRegression(X, np.sin(3 * X) + NOISE / 3),
    "quantile": lambda: rdpd.QuantileRegression(X, Y, 0.8),
    "quantiles": lambda: rdpd.QuantileRegression(X, Y, [0.2, 0.8]),
    "mixture": lambda: rdpd.Mixture(NOISE[:60], scale=1),
    "ar": lambda: rdpd.AR(SERIES, order=2),
    "poisson_ar": lambda: rdpd.PoissonAR(np.random.default_rng(0).poisson(np.exp(1.5 + SERIES / 4))),
    "garch": lambda: rdpd.GARCH(NOISE[::-1] * np.exp(SERIES / 3)),
    "diffusion": lambda: rdpd.Diffusion(SERIES.to_numpy(), dt=0.1, process="ou"),
    "chain": lambda: rdpd.MarkovChain(LABELS),
}
NON_SCALAR_MODELS = ["vectors", "classes", "chain"]


@functools.cache
def sample_posterior(model_name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rdpd.SamplingWarning)  # 400 draws are sufficient for these tests
        return MODELS[model_name]().sample(draws=400, rng=0)


def create_axes():
    return Figure(layout="constrained").subplots()


def get_rendered_text(ax):
    from matplotlib import rc_context

    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    return {node.text for node in ElementTree.fromstring(svg.getvalue()).iter("{http://www.w3.org/2000/svg}text")}


def get_scatter_points(ax, label):
    return next(artist for artist in ax.collections if artist.get_label() == label).get_offsets().data


@pytest.mark.parametrize("model_name", MODELS)
def test_plotted_values_match_result(model_name):
    posterior = sample_posterior(model_name)
    for result in posterior, posterior.model.fit():
        ax = create_axes()
        row_count = result.model.rows
        if model_name != "mixture" or result is posterior:
            assert result.plot_intervals(ax=ax) is ax
            np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], result.interval())
        is_inlier = ~np.asarray(result.outliers())[-row_count:]
        if model_name != "vectors":
            plotted_points = get_scatter_points(result.plot_weights(ax=create_axes()), "Data")
            np.testing.assert_allclose(plotted_points[:, 1], np.asarray(result.weights)[-row_count:][is_inlier])
        if model_name in NON_SCALAR_MODELS:
            with pytest.raises(TypeError, match="one number a row"):
                result.plot_fit(ax=ax)
        else:
            assert len(get_scatter_points(result.plot_fit(ax=create_axes()), "Data")) == is_inlier.sum()
        if result.model.postestimation.forecast:
            line = result.plot_forecast(5, ax=create_axes()).lines[-1]
            np.testing.assert_allclose(line.get_ydata(), np.reshape(result.forecast(5)["mean"], (5, -1))[:, -1])


def test_plot_fit_marks_outliers_and_draws_prediction_band():
    stars = rdpd.datasets.stars()
    posterior = rdpd.Regression(stars[["log_temperature"]], stars["log_light"]).sample(rng=0)
    ax = posterior.plot_fit(ax=create_axes())
    expected_outliers = {tuple(row) for row in stars.iloc[[10, 19, 29, 33]].to_numpy()}
    assert expected_outliers <= set(map(tuple, get_scatter_points(ax, "Outliers")))
    x, fitted_values = ax.lines[0].get_data()
    np.testing.assert_allclose(fitted_values, posterior.mean()[0] + posterior.mean()[1] * x)
    band = ax.collections[-1].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([band.min(), band.max()], posterior.predict_interval(x).ravel()[[0, -1]])


@pytest.mark.parametrize(("model_name", "new_X"), [("iid", None), ("regression", [0.5, 2.5]), ("logistic", [1.0])])
def test_predictive_curves_are_normalized(model_name, new_X):
    ax = sample_posterior(model_name).plot_predictive(new_X, ax=create_axes())
    assert len(ax.lines) == len(new_X or [0])
    for z, density in (line.get_data() for line in ax.lines):
        assert (density.sum() if model_name == "logistic" else np.trapezoid(density, z)) == pytest.approx(1, abs=0.01)


def test_dask_results_support_only_output_without_row_data():
    import dask.array as da

    posterior = rdpd.IID(da.from_array(Y, 100)).sample(draws=400, rng=0)
    z, density = posterior.plot_predictive(ax=create_axes()).lines[0].get_data()
    assert np.trapezoid(density, z) == pytest.approx(1, abs=0.01)
    for call in posterior.plot_fit, posterior.plot_weights:
        with pytest.raises(ValueError, match="(plot_fit|plot_weights) is not available for Dask"):
            call()


def test_special_characters_are_rendered_literally():
    posterior = sample_posterior("names")
    assert get_rendered_text(posterior.plot_intervals(ax=create_axes(), label="$x__$")) >= {*SPECIAL_NAMES, "$x__$"}
    assert "$a__$" in get_rendered_text(posterior.plot_fit("$a__$", ax=create_axes()))
    path = posterior.path([0.4, 0.5], rng=0)
    ax = path.plot(ax=create_axes())
    assert get_rendered_text(ax) >= set(SPECIAL_NAMES)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [path_posterior.mean()[1] for path_posterior in path])


def test_results_on_shared_axes_are_aligned_by_name():
    ax = sample_posterior("regression").plot_intervals(ax=create_axes())
    sample_posterior("iid").plot_intervals(ax=ax)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["Intercept", "x0", "scale", "loc"]
    assert ax.lines[1].get_ydata().round().tolist() == [3, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda posterior: posterior.plot_intervals("slope"), "Unknown parameter"),
        (lambda posterior: posterior.plot_fit("x1"), "Unknown column"),
        (lambda posterior: posterior.plot_fit([1, 2]), "each of 300 rows"),
        (lambda posterior: posterior.model.fit().plot_fit(kind="curve"), "Unknown kind"),
        (lambda posterior: posterior.plot_fit(level=95), "level"),
        (lambda posterior: posterior.plot_predictive(), "up to 10 rows"),
    ],
)
def test_invalid_plot_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(sample_posterior("regression"))


@pytest.mark.parametrize("model_name", ["names", "quantiles", "mixture", "chain"])
def test_html_matches_text_repr(model_name):
    for result in sample_posterior(model_name), sample_posterior(model_name).model.fit():
        document = ElementTree.fromstring(f"<div>{result._repr_html_().replace('<br/>', ' ')}</div>")
        cells = ["".join(node.itertext()) for node in document.iter() if node.tag in ("p", "th", "td")]
        assert " ".join(cells).split() == repr(result).split()
        assert document.find(".//b") is None
        assert all(text.count("$") < 2 for text in document.itertext())


def test_html_preserves_significant_digits_at_small_scale():
    document = ElementTree.fromstring(rdpd.IID(1e-9 * NOISE + 1e-3).fit()._repr_html_())
    assert float(document.find(".//td").text) - 1e-3 == pytest.approx(1e-9 * rdpd.IID(NOISE).fit().params[0], abs=2e-12)

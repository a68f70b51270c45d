"""The API reference is complete and true."""

import inspect
import re
from pathlib import Path

import pytest

import rdpd
from rdpd._models.quantile.multi_quantile_results import MultiQuantileResult
from rdpd._results.path import AlphaPath
from rdpd._results.result import Result

SPANS = re.findall(r"`([^`]+)`", (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8"))
MENTIONED = {re.match(r"\w*", span)[0] for span in SPANS}
PUBLIC = {name: getattr(rdpd, name) for name in dir(rdpd)} | {
    name: getattr(module, name) for module in (rdpd.misspec, rdpd.datasets) for name in module.__all__
}


def list_descendants(base):
    return [base, *(descendant for child in base.__subclasses__() for descendant in list_descendants(child))]


CLASSES = {
    *filter(inspect.isclass, PUBLIC.values()),
    *list_descendants(Result),
    *list_descendants(MultiQuantileResult),
    AlphaPath,
}


def test_every_public_name_is_listed():
    assert {"Regression", "DPDRegressor", "project", "stars"} <= set(PUBLIC)
    assert not set(PUBLIC) - MENTIONED


def test_every_method_and_property_is_listed():
    own = {base for kind in CLASSES for base in kind.__mro__ if base.__module__.startswith("rdpd.")}
    members = {name for base in own for name in vars(base) if not re.match(r"_|set_\w+_request", name)}
    arguments = {name for span in SPANS if "(" in span for name in re.findall(r"\w+", span)}
    fields = {name for base in own for name in getattr(base, "__dataclass_fields__", ())}
    assert not members - MENTIONED - (arguments & fields)


@pytest.mark.parametrize("span", [span for span in SPANS if span.partition("(")[0] in PUBLIC and "(" in span])
def test_arguments_are_as_listed(span):
    name, *arguments = re.findall(r"\w+", span)
    parameters = inspect.signature(PUBLIC[name]).parameters.values()
    assert arguments == [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def test_nothing_public_is_compiled_so_none_needs_a_stub():
    for value in [*filter(inspect.isroutine, PUBLIC.values()), *(base for kind in CLASSES for base in kind.__mro__)]:
        assert not value.__module__.startswith("rdpd._kernels")

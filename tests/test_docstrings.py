"""Every public class, method and function has a numpydoc docstring, and its examples run."""

import doctest
import functools
import inspect

import pytest
from numpydoc.docscrape import NumpyDocString

import rdpd
from rdpd._models.base import Model
from rdpd._models.quantile.multi_quantile_results import MultiQuantileResult
from rdpd._results.path import AlphaPath
from rdpd._results.result import Result

EXPORTED = [
    *(getattr(rdpd, name) for name in dir(rdpd)),
    *(getattr(module, name) for module in (rdpd.misspec, rdpd.datasets) for name in module.__all__),
]


def list_descendants(base):
    return [base, *(descendant for child in base.__subclasses__() for descendant in list_descendants(child))]


def is_own(value):
    return getattr(value, "__module__", "").startswith("rdpd.")


RESULT_CLASSES = [*list_descendants(Result), *list_descendants(MultiQuantileResult), AlphaPath]
CLASSES = [*filter(inspect.isclass, EXPORTED), *filter(is_own, RESULT_CLASSES)]
FUNCTIONS = list(filter(inspect.isfunction, EXPORTED))
MEMBERS = {
    f"{base.__name__}.{name}": getattr(base, name)
    for public_class in CLASSES
    for base in filter(is_own, public_class.__mro__)
    for name in vars(base)
    if not name.startswith("_") and not name.endswith("_request")
}
METHODS = {name: member for name, member in MEMBERS.items() if inspect.isroutine(member) and callable(member)}
ROUTINES = {
    name: routine
    for name, routine in ({function.__name__: function for function in FUNCTIONS} | METHODS).items()
    if not getattr(routine, "__isabstractmethod__", False)
}
MODELS = {value.__name__: value for value in EXPORTED if inspect.isclass(value) and issubclass(value, Model)}
OBJECTS = {value.__name__: value for value in CLASSES} | ROUTINES


def get_documented_parameters(value):
    sections = NumpyDocString(inspect.getdoc(value) or "")
    return {name.strip("* ") for entry in sections["Parameters"] for name in entry.name.split(",")}


@pytest.mark.parametrize("name", ROUTINES)
def test_routine_documents_its_parameters_and_return_value(name):
    routine = ROUTINES[name]
    parameters = list(inspect.signature(routine).parameters)
    is_unbound_method = name in METHODS and not inspect.ismethod(routine)
    assert get_documented_parameters(routine) == set(parameters[1:] if is_unbound_method else parameters)
    sections = NumpyDocString(inspect.getdoc(routine) or "")
    assert sections["Returns"] or sections["Raises"]


@pytest.mark.parametrize("name", MODELS)
def test_model_documents_its_parameters_with_examples_and_references(name):
    assert get_documented_parameters(MODELS[name]) == set(inspect.signature(MODELS[name]).parameters)
    sections = NumpyDocString(MODELS[name].__doc__)
    assert sections["Examples"]
    assert sections["References"]


def test_every_class_and_property_has_a_summary():
    properties = {
        name: member for name, member in MEMBERS.items() if isinstance(member, property | functools.cached_property)
    }
    assert not [name for name, value in (OBJECTS | properties).items() if not inspect.getdoc(value)]


@pytest.mark.parametrize("name", [name for name, value in OBJECTS.items() if ">>>" in (value.__doc__ or "")])
def test_example_prints_its_stated_output(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(OBJECTS[name]), {}, name, None, None)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed

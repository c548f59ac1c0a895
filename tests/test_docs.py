"""Every ```python block of the README and the docs runs; a page's blocks share a namespace.

A block that cannot run here, such as one for a cluster, is fenced as ```py.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import purejaxppo as ppo

pytestmark = pytest.mark.optimized

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(path):
    return path.read_text(encoding="utf-8")


def list_examples(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(page), re.M | re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if list_examples(p)], ids=lambda p: p.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in list_examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    results = [value for value in namespace.values() if isinstance(value, ppo.Result)]
    assert not any(result.diverged.any() for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_the_readme_links_every_page():
    readme = read_page(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_config_field_is_documented():
    text = read_page(ROOT / "docs" / "config.md")
    assert [f.name for f in dataclasses.fields(ppo.Config) if f"`{f.name}`" not in text] == []


def parse_api_index():
    """Map each name in the first column of api.md's first table to its signature, or to ""."""
    index = read_page(ROOT / "docs" / "api.md").partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| ([^|]*)", index, re.M))
    return dict(re.findall(r"`(\w+)(\([^`]*\))?`", first_column))


def test_the_api_reference_lists_exactly_the_public_names():
    stub = ast.parse(read_page(ROOT / "purejaxppo" / "__init__.pyi"))
    public_names = {node.asname for node in ast.walk(stub) if isinstance(node, ast.alias)}
    assert parse_api_index().keys() == public_names
    reference = read_page(ROOT / "docs" / "reference.md")
    assert set(re.findall(r"^::: purejaxppo\.(\w+)", reference, re.M)) == public_names


def test_the_api_reference_has_the_actual_signatures():
    def list_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    for name, signature in parse_api_index().items():
        value = getattr(ppo, name)
        if not signature:
            assert inspect.isclass(value) or inspect.ismodule(value), name
            continue
        documented = list_parameters(eval(f"lambda {signature[1:-1]}: None"))
        actual = [p for p in list_parameters(value) if (name, p[0]) != ("gae", "scan")]  # internal
        assert documented == actual, name

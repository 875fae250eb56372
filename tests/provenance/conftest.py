import pytest

from editing import forget_project_modules, write_line_project


@pytest.fixture(autouse=True)
def line_project(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    write_line_project()
    yield
    forget_project_modules()

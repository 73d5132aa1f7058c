"""Which Pythons and series of torch `make wheel` pairs."""

from argparse import ArgumentParser

import pytest

from scripts.wheels.matrix import subset


def test_a_python_gets_only_the_series_that_exist_for_it():
    plan = subset(ArgumentParser(), ["3.10", "3.12"], ["2.16", "2.11", "2.11"])
    assert plan == {"3.10": ["2.11"], "3.12": ["2.11", "2.16"]}


def test_a_python_with_none_is_named(capsys):
    assert subset(ArgumentParser(), ["3.10", "3.12"], ["2.16"]) == {"3.12": ["2.16"]}
    assert "Passing over Python 3.10" in capsys.readouterr().out


def test_an_empty_plan_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        subset(ArgumentParser(), ["3.10"], ["2.16"])
    assert "none of these Pythons" in capsys.readouterr().err

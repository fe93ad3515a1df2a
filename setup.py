"""The list of packages. pyproject.toml cannot both find them and add one from another folder."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(), "lightprobe.configs"])

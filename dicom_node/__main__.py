"""This module lets `python -m dicom_node` run the `scopenode` command."""

from dicom_node.cli import main

main(prog_name="scopenode")

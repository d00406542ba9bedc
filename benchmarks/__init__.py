"""Measurements of speed, memory and quality. Run each from the root of a clone, as `python -m benchmarks.NAME`."""

import argparse


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

"""Take in new test results, and rewrite the docs' tables and charts from all the result files."""

import argparse
from pathlib import Path

from tileops_core.errors import CommandError

from . import evidence, pages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a conformance run's --json, or the compilation tests' --junitxml",
    )
    results = pages.ROOT / pages.RESULTS
    try:
        for path in [*parser.parse_args().files, *evidence.undigested(results)]:
            print("wrote", evidence.digest(path, results).relative_to(pages.ROOT))
        for path in pages.write(pages.ROOT):
            print("wrote", path.relative_to(pages.ROOT))
    except (CommandError, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()

"""Plot the metrics of one or more runs, live or finished, on an HTML page that opens offline."""

import argparse
import os
from collections.abc import Sequence

from jaxlm.errors import InputError, printable
from jaxlm.storage import full_path, write_bytes


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("jaxlm report", description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run folder, local or on gs://")
    parser.add_argument("--out", metavar="FILE", default="report.html", help="the page to write (default: report.html)")
    options = parser.parse_args(arguments)
    out = full_path(options.out)
    if os.path.isdir(out):
        raise InputError(f"--out {options.out} is a folder; name a file, such as {os.path.join(out, 'report.html')}")
    if os.path.exists(out) and not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out {options.out} already exists and is not an .html file, so it is not overwritten")

    from jaxlm.monitor.report import render_report

    page = render_report(options.runs)
    write_bytes(out, page.encode(errors="replace"))  # a name or a sample may hold half a character
    print(printable(out))

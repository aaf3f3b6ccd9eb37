"""The command ``verify``."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from fused_ntm.cli.console import print_table, show_progress

if TYPE_CHECKING:
    from fused_ntm.testing import OpReport, Verification


def verify(
    op: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this op or layer, such as address or NTM.")
    ] = None,
    dtype: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this dtype, such as float32.")
    ] = None,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="Only this device.  [default: cpu, and cuda if present]"),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the full results as JSON, for a bug report.")
    ] = False,
) -> None:
    """Check the kernels against their references on this machine."""
    from fused_ntm import testing
    from fused_ntm.training import choose_device

    with show_progress("checks") as update_progress:
        verification = testing.verify(
            op, dtype, device=device and str(choose_device(device)), progress=update_progress
        )
    if as_json:
        print(json.dumps(verification.as_dict(), indent=2))
    else:
        _print_verification(verification)
    if not verification.passed:
        raise Exit(1)


def _format_status(report: "OpReport") -> str:
    if report.passed:
        return f"ok {max(case.share for case in report.cases):.2f}"
    return f"FAILED {len(report.failures)}/{len(report.cases)}" if report.failures else "not run"


def _print_verification(verification: "Verification") -> None:
    table: dict[tuple[str, str, str], dict[str, str]] = {}
    for result in verification.results:
        table.setdefault((result.op, result.backend, result.device), {})[result.dtype] = _format_status(
            result.report
        )
    if table:
        headings = ["op", "backend", "device", *next(iter(table.values()))]
        print_table([headings, *[[*key, *statuses.values()] for key, statuses in table.items()]], str.ljust)
        print("\nEach number is the largest ratio of an error against float64 to its bound.")
    for result in verification.results:
        for case in result.report.failures[:1]:  # --json lists every failure
            print(f"\n{result.op} on {result.backend}: {case}")
        for case in result.report.cases:
            if case.status == "skipped":
                print(f"Not run: {result.op} on {result.backend}: {case}")
    for reason in verification.not_run:
        print(f"Not run: {reason}")
    statuses = [case.status for result in verification.results for case in result.report.cases]
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped")))

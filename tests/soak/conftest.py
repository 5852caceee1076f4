from collections import Counter


def pytest_terminal_summary(terminalreporter):
    """Prints the faults that fired in the parts that passed, by kind."""
    reports = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", [])]
    if parts := [Counter(report["fired"]) for report in reports if "fired" in report]:
        fired = sum(parts, Counter())
        terminalreporter.section(f"{fired.total()} faults fired in the {len(parts)} parts that passed")
        for kind, count in sorted(fired.items()):
            terminalreporter.line(f"{count:5}  {kind}")

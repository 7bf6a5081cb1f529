"""Tests mark the lines that they expect to be blamed with a comment."""

import linecache


def source_at(site):
    return linecache.getline(site.file or "", site.line or 0)


def is_culprit(site):
    return "# culprit" in source_at(site)


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]

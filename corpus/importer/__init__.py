"""Turns bug reports into entries. Scripts are interpreted from their syntax trees, and never executed."""

from corpus.importer.limits import MAX_REPORT_BYTES
from corpus.importer.report import Imported, import_report

__all__ = ["MAX_REPORT_BYTES", "Imported", "import_report"]

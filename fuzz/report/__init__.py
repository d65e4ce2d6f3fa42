"""A campaign's folder as one HTML page that needs nothing else, not even a network."""

import base64
import hashlib
import warnings
from collections import Counter
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fuser import __version__
from fuzz.campaign.files import Warn
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import epoch_of
from fuzz.report import charts, coverage
from fuzz.report.cards import cards
from fuzz.wording import clock, count, is_web_link, mark_text, printable

__all__ = ["render"]


def render(folder: Path, warn: Warn = warnings.warn) -> str:
    """The page for the campaign in `folder`, which may still be running. Nothing in the folder is run or changed."""
    stored = Folder(folder, warn)
    ledger = stored.read_ledger()
    findings = cards(ledger, folder, warn)
    templates = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    templates.filters.update(count=count, number="{:,}".format, clock=clock, mark_text=mark_text)
    templates.tests.update(web_link=is_web_link)
    style, script = (files(__name__).joinpath("templates", name).read_text("utf-8") for name in ("page.css", "page.js"))
    return templates.get_template("page.html").render(
        ledger=ledger,
        environment=ledger.conditions.environment if ledger.conditions else findings[0].environment if findings else {},
        cards=findings,
        kinds=Counter(card.finding.kind for card in findings),
        discoveries=charts.discoveries(ledger, findings),
        throughput=charts.throughput(ledger),
        groups=coverage.groups(ledger),
        pairs=coverage.pairs(ledger),
        rules=stored.rules(epoch_of(max(ledger.next_index - 1, 0))),
        version=__version__,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
